"""One step of a model on a global batch, of which each rank has a share of the rows. All ranks end it alike."""

"""Recurrent ops and CTC, whose rows are not always on the first axis."""

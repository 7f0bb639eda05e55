"""The run directory: its names, records and storage. Nothing here needs TensorFlow."""

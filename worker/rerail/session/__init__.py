"""Who this process is, and its line to the agent. Nothing here loads TensorFlow."""

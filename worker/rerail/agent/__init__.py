"""A pod's first process: it supervises the trainer and serves HTTP. It loads no TensorFlow."""

"""Replacements for parts of Keras, TensorFlow and Python, one concern to a file."""

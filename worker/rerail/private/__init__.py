"""Every use of a private TensorFlow or Keras name. `tests/private/` fails when a new version moves one."""

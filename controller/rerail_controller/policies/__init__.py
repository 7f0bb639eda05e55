"""The parts of a decision, one to a file. None of them does I/O or reads a clock."""

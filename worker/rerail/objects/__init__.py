"""The state that a script keeps in Python objects: finding it, noticing its changes, saving and restoring it.

An input's threads may add to any dict or set of the script's meanwhile, so each loop over one goes over a copy.
"""

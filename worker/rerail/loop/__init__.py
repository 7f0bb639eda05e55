"""`fit`, `evaluate` and `batches`, over one lockstep driver. Read `lockstep.py` first, then `fit.py` and `stage.py`."""

"""`rerail report`: a run as one page."""

"""`rerail check` inside the workers, and `rerail.assert_same_data`."""

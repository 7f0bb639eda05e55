"""The job's spec, the decisions about it, and the two back ends that carry them out."""

"""Splitting the graph of a step, traced for a whole batch, into work for each slice of its rows and work for all."""

from rerail.split.exchanging import Request, alone, combined
from rerail.split.graph import Combine
from rerail.split.planning import Plan, plan
from rerail.split.running import Computation, SplitStep

__all__ = ["Combine", "Computation", "Plan", "Request", "SplitStep", "alone", "combined", "plan"]

"""Checking every backward pass of a net against finite differences."""

from puzzle.inspect.gradient_check.check import gradientCheck
from puzzle.inspect.gradient_check.report import GradientReport, ReportRow, Verdict

__all__ = ["GradientReport", "ReportRow", "Verdict", "gradientCheck"]

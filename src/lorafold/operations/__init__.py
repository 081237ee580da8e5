"""Holds each public function with its report. Each parses its options, plans, runs and reports."""

"""One verb each: plan, run, report."""

"""Whole-process benchmarks of lorafold beside its peers. They need Linux and GNU coreutils."""

"""Turns shardbench's result files into pages and figures. It reads nothing else."""

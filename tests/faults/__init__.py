"""Faults in real processes: what each rank is told, how soon, and what is left afterwards."""

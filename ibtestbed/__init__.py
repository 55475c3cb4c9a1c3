"""Shows what InfiniBand faults do to distributed AI.

The command line is the interface. Of the Python names, only those in ``__all__`` are public.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]

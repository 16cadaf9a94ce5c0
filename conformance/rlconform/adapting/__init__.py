"""What the worker and the adapters share: the base class, whose fault an exception is, and two ranks."""

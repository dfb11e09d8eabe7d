"""The release. It is stated here so that a clone can be run without being installed."""

__version__ = "0.1.0"

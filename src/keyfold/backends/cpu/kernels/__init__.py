"""The loops. Each is compiled once for each variant that a plan asks for."""

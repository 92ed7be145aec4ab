"""`simulator.estimate` against a real GPU: the shapes, their measurement, the calibration and the report."""

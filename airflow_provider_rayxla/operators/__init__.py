"""Operators. Each turns its arguments into a spec, and a result into XCom."""

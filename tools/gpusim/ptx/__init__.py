"""PTX text: its syntax, its control flow and the decoding of its operands."""

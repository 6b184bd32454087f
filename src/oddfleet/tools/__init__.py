"""What users run beside training: `bench`, `verify` and `doctor`."""

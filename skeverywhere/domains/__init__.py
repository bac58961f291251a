"""Requirements on a whole domain: fitting under them, searches for counterexamples, and proofs."""

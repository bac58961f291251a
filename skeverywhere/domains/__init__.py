"""Requirements on a whole domain: searches for counterexamples, and proofs."""

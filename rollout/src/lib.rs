//! Batched and constrained generation over shared prefixes

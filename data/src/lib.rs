//! Steps, verdicts, importers, splits, prompt layout and metrics for guardsmith

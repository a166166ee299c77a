//! How long work reports on itself. The library prints nothing.

/// Receives news of long work, one task at a time.
pub trait Progress {
    /// Something that the user should read.
    fn note(&self, _message: &str) {}
    /// A task of `total` units begins, `done` of which an earlier run finished.
    fn start(&self, _task: &str, _done: usize, _total: usize) {}
    /// The task that began last stops after this many seconds, whatever is left of it.
    fn limit(&self, _seconds: f64) {}
    /// One more unit is done.
    fn advance(&self, _detail: &str) {}
    /// The task that began last is over.
    fn finish(&self) {}
}

/// Reports nothing.
pub struct Silent;

impl Progress for Silent {}

//! How long libtorch's CPU threads spin while they wait for each other.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::Command;

const SPINS: &str = "GOMP_SPINCOUNT";
/// Enough to bridge the gap between two operators. libgomp's own 300,000 last for milliseconds, so
/// on a busy machine each operator burns a time slice waiting for a thread that isn't running.
const BRIEFLY: &str = "1000";

/// Starts this process again with brief spins, as libgomp reads its settings before `main`. It
/// keeps its id and its open files. If that fails, it goes on as it is.
pub(crate) fn spin_briefly() {
    let is_chosen = [SPINS, "OMP_WAIT_POLICY"].map(env::var_os) != [None, None];
    if is_chosen || env::var_os("OMP_NUM_THREADS").is_some_and(|threads| threads == "1") {
        return;
    }
    let mut arguments = env::args_os();
    if let (Ok(binary), Some(name)) = (env::current_exe(), arguments.next()) {
        let mut again = Command::new(binary);
        let _ = again.arg0(name).args(arguments).env(SPINS, BRIEFLY).exec();
    }
}

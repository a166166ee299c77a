//! Running out of memory. tch panics when libtorch's allocator fails; users get an error.

use std::panic::{self, AssertUnwindSafe};

use crate::{Error, Result};

/// How libtorch, the CUDA runtime, NCCL and cuBLAS say it, on a GPU and on the host.
const ON_GPU: [&str; 2] = ["out of memory", "CUBLAS_STATUS_ALLOC_FAILED"];
const ON_HOST: [&str; 2] = ["can't allocate memory", "std::bad_alloc"];

/// The parts of a run that different settings bound.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Stage {
    Weights,
    Drawing,
    Rollout,
    Update,
    Validation,
    Export,
}

impl Stage {
    /// Does `work`. If memory runs out, the error names what to lower.
    pub(crate) fn run<T>(self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        catch(work, || {
            let (doing, mend) = self.doing_and_mend();
            format!(
                " while {doing}; {mend}. `guardsmith train CONFIG --dry-run` shows what needs how much"
            )
        })
    }

    fn doing_and_mend(self) -> (&'static str, &'static str) {
        match self {
            Self::Weights => (
                "making the weights and the optimiser's state",
                "train adapters with lora.rank, use more ranks, drop the reference with train.kl_weight = 0, or take a smaller model.id",
            ),
            Self::Drawing => (
                "reading steps to choose among them or their windows",
                "lower prompt.max_tokens, or set train.mined_batches = 1 and data.skip_too_long = true",
            ),
            Self::Rollout => (
                "sampling rollouts",
                "lower rollout.batch_prompts, or else rollout.per_prompt, answer.max_tokens or prompt.max_tokens",
            ),
            Self::Update => (
                "computing an update",
                "set train.activation_checkpointing = true or lower train.micro_batch_tokens, or else lower prompt.max_tokens or answer.max_tokens",
            ),
            Self::Validation => (
                "validating",
                "lower prompt.max_tokens or answer.max_tokens, or set train.validate_every = 0",
            ),
            Self::Export => (
                "exporting",
                "the checkpoint is whole, so run `guardsmith export` on it with more memory, or with --set device=cpu",
            ),
        }
    }
}

/// Does a program's whole work. If libtorch runs out of memory, that is an error, and the panic
/// that tch makes of it isn't printed. This sets the process's panic hook.
pub fn report_exhaustion<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let print_panic = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        if info.payload_as_str().and_then(shortage).is_none() {
            print_panic(info);
        }
    }));
    catch(work, || {
        "; free some, or use a smaller model or another device".into()
    })
}

fn catch<T>(work: impl FnOnce() -> Result<T>, advice: impl Fn() -> String) -> Result<T> {
    let explained = |shortage: String| Err(Error::Unavailable(shortage + &advice()));
    // Whatever `work` leaves half done is dropped with the run that the error ends.
    match panic::catch_unwind(AssertUnwindSafe(work)) {
        // Native calls of our own give libtorch's message as an error.
        Ok(Err(Error::Model(message))) => {
            shortage(&message).map_or(Err(Error::Model(message)), explained)
        }
        Ok(outcome) => outcome,
        Err(payload) => match payload
            .downcast_ref()
            .and_then(|text: &String| shortage(text))
        {
            Some(shortage) => explained(shortage),
            None => panic::resume_unwind(payload),
        },
    }
}

/// What ran out, and the size that was refused, if `message` is an allocator's.
fn shortage(message: &str) -> Option<String> {
    let says = |phrases: [&str; 2]| phrases.iter().any(|phrase| message.contains(phrase));
    let memory = match (says(ON_HOST), says(ON_GPU)) {
        (true, _) => "host",
        (_, true) => "GPU",
        _ => return None,
    };
    let size = message
        .split_once("ried to allocate ")
        .and_then(|(_, rest)| {
            let (number, rest) = rest.split_once(' ')?;
            let unit = rest.split('.').next()?;
            Some(format!(" (no room for {number} {unit} more)"))
        });
    Some(format!(
        "out of {memory} memory{}",
        size.unwrap_or_default()
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_allocators_panic_becomes_an_error() {
        let outcome = |text: &str| {
            let text = format!("called `Result::unwrap()` on an `Err` value: Torch({text:?})");
            panic::catch_unwind(|| {
                Stage::Rollout.run::<()>(|| panic::resume_unwind(Box::new(text)))
            })
        };
        for (text, expected) in [
            (
                "CUDA out of memory. Tried to allocate 1.45 GiB. GPU 0 has a total capacity of",
                "out of GPU memory (no room for 1.45 GiB more) while sampling rollouts; lower rollout.batch_prompts",
            ),
            (
                "CUDA error: out of memory\nSearch for",
                "out of GPU memory while",
            ),
        ] {
            let error = outcome(text).unwrap().unwrap_err();
            assert!(error.to_string().starts_with(expected), "{error}");
            assert!(!error.is_bad_input());
        }
        assert!(outcome("mat1 and mat2 shapes cannot be multiplied").is_err());
    }
}

//! A guard's weights, in each form that it can take.

use std::fs;
use std::path::Path;

use guardsmith_model::{Adapter, Decoder, ModelFolder, Placement, Precision};
use tch::{Device, Kind};

use super::provenance::{adapter_base, portable};
use crate::checkpoint::Checkpoint;
use crate::parent::{self, is_undone_by_bf16};
use crate::staging::at;
use crate::{Config, Error, Result};

/// What an exported guard holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// A whole model, with any adapter merged in.
    Whole,
    /// Only a LoRA adapter, which names its base model.
    Adapter,
}

/// Where to run what was written.
pub(super) struct Written {
    /// With nothing rounded, for its known answer.
    pub(super) exact: Placement,
    /// On the config's device and in its precision, for its calibration.
    pub(super) served: Placement,
}

/// Only one whole copy of the weights exists at any time, on the host.
pub(super) fn write(
    checkpoint: &Checkpoint,
    config: &Config,
    base: &ModelFolder,
    form: Form,
    folder: &Path,
) -> Result<Written> {
    let on_host = |kind| {
        let device = Device::Cpu;
        Decoder::load(base, Placement { device, kind }).map(|model| model.merged_weights())
    };
    let Some(lora) = config.lora.resolve(base.config())? else {
        if form == Form::Adapter {
            return Err(Error::input(
                "this run trained every weight, so it has no adapter; leave --adapter out, or train with lora.rank",
            ));
        }
        let served = Placement::resolve(config.device, config.model.precision)?;
        let weights = on_host(served.kind)?;
        checkpoint.read_weights(&weights)?;
        base.write_with(&weights, served.kind, folder)?;
        return Ok(Written {
            exact: served,
            served,
        });
    };

    // In bf16 the adapter stays whole and its base is rounded, which would undo a guard.
    let continues = checkpoint.continues_adapter(base)?;
    let base_must_be_f32 = !continues && is_undone_by_bf16(base);
    let precision = if base_must_be_f32 {
        Precision::F32
    } else {
        config.model.precision
    };
    let served = Placement::resolve(config.device, precision)?;
    let weights = lora.initial_weights(base.config(), Placement::CPU, config.seed);
    checkpoint.read_weights(&weights)?;
    let adapter = Adapter { lora, weights };
    match form {
        Form::Adapter if base_must_be_f32 => {
            return Err(Error::input(format!(
                "{} is itself a guard, and an adapter's server would round away what that learnt; leave --adapter out",
                config.model.id
            )));
        }
        Form::Adapter if continues => {
            under_adapter(base, config)?.write_adapted(&adapter, folder)?
        }
        Form::Adapter => base.write_adapted(&adapter, folder)?,
        Form::Whole => {
            if !base_must_be_f32 {
                let mut named = base.adapter_base()?.unwrap_or_else(|| base.as_base());
                let apart = folder.join(ModelFolder::MERGED_ADAPTER);
                named.name = portable(&named.name);
                at(&apart, fs::create_dir(&apart))?;
                adapter.write(&named, Kind::Float, &apart)?;
            }
            let mut weights = match continues {
                // The new adapter takes the place of the earlier one, whose names it has.
                true => Decoder::load_apart(base, Placement::CPU)?.weights_apart(),
                false => on_host(Kind::Float)?,
            };
            weights.extend(adapter.weights);
            adapter.lora.merge(&mut weights);
            base.write_with(&weights, Kind::Float, folder)?;
        }
    }
    Ok(Written {
        exact: Placement::CPU,
        served,
    })
}

/// The model under a guard's adapter. A whole guard has its weights, but an adapter must name it.
fn under_adapter(guard: &ModelFolder, config: &Config) -> Result<ModelFolder> {
    let named = guard.adapter_base()?.unwrap_or_else(|| guard.as_base());
    let id = config.model.base.as_ref().unwrap_or(&named.name);
    let fault = |problem: String| {
        Error::input(format!(
            "an adapter must name the model under that of {}, and {problem}; add --set model.base=FOLDER, or leave --adapter out",
            config.model.id
        ))
    };
    let base = ModelFolder::find(id, named.revision.as_deref())
        .map_err(|cause| fault(format!("{id} can't be opened ({cause})")))?;
    let provenance = parent::manifest(guard)?.map(|guard| guard.provenance);
    match adapter_base(&provenance.unwrap_or_default())["fingerprint"] == base.fingerprint()? {
        true => Ok(base),
        false => Err(fault(format!("{id} has other weights"))),
    }
}

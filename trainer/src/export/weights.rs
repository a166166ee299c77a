//! A guard's weights, in each form that it can take.

use std::fs;
use std::path::Path;

use guard_infer::parts::Manifest;
use guardsmith_model::{Adapter, Decoder, ModelFolder, Placement, Precision};
use tch::{Device, Kind};

use super::portable;
use crate::checkpoint::Checkpoint;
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
    /// As it runs by default on the config's device, for its calibration.
    pub(super) served: Placement,
}

/// Whether it is a guard whose training may be finer than bf16 can show.
pub(crate) fn is_undone_by_bf16(model: &ModelFolder) -> bool {
    model.is_adapter() || Manifest::read(model.path()).is_ok_and(|guard| guard.is_in_f32())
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
    let base_must_be_f32 = is_undone_by_bf16(base);
    let precision = if base_must_be_f32 {
        Precision::F32
    } else {
        Precision::Auto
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
        Form::Adapter => base.write_adapted(&adapter, folder)?,
        Form::Whole => {
            if !base_must_be_f32 {
                let (mut named, apart) = (base.as_base(), folder.join(ModelFolder::MERGED_ADAPTER));
                named.name = portable(&named.name);
                at(&apart, fs::create_dir(&apart))?;
                adapter.write(&named, Kind::Float, &apart)?;
            }
            let mut weights = on_host(Kind::Float)?;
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

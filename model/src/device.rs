//! Where a model runs, and in what precision.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use tch::{Cuda, Device, Kind};

use crate::{Error, Result, native};

/// A device as users write it: `auto`, `cpu`, `cuda` or `cuda:N`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
#[non_exhaustive]
pub enum DeviceChoice {
    /// The first GPU if there is one, or else the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// The GPU with this index.
    Cuda(usize),
}

/// The number format of weights and activations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Precision {
    /// bf16 on a GPU; f32 on a CPU, where bf16 is often many times slower.
    #[default]
    Auto,
    /// 32-bit floats.
    F32,
    /// 16-bit brain floats.
    Bf16,
    /// 8-bit integers in the products and f32 between them. Only for running a guard on a CPU.
    Int8,
}

/// A device that exists, and the format of the tensors on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    /// Where tensors live.
    pub device: Device,
    /// The format of weights and activations.
    pub kind: Kind,
}

impl Placement {
    /// f32 on the CPU.
    pub const CPU: Self = Self {
        device: Device::Cpu,
        kind: Kind::Float,
    };

    /// Finds the chosen device. A GPU that isn't there is an error, never a silent CPU run.
    pub fn resolve(choice: DeviceChoice, precision: Precision) -> Result<Self> {
        if let DeviceChoice::Cuda(index) = choice {
            find_gpu(index).map_err(|cause| {
                Error::Input(format!(
                    "device {choice} is not available: {cause}, or use the device `cpu` or `auto`"
                ))
            })?;
        }
        Self::assume(choice, precision)
    }

    /// As [`Self::resolve`], but a GPU that is named is taken on trust. It is for planning only.
    pub fn assume(choice: DeviceChoice, precision: Precision) -> Result<Self> {
        let device = match choice {
            DeviceChoice::Cpu => Device::Cpu,
            DeviceChoice::Auto => find_gpu(0).unwrap_or(Device::Cpu),
            DeviceChoice::Cuda(index) => Device::Cuda(index),
        };
        let kind = match precision {
            Precision::Auto if device.is_cuda() => Kind::BFloat16,
            Precision::Auto | Precision::F32 => Kind::Float,
            Precision::Bf16 => Kind::BFloat16,
            Precision::Int8 => {
                return Err(Error::Input("the precision int8 is only for running a guard on a CPU; use auto, f32 or bf16".into()));
            }
        };
        Ok(Self { device, kind })
    }

    /// As [`Self::resolve`], for a model that is only run. With int8 it is loaded in f32 on the
    /// CPU, for [`Decoder::rounded_to`](crate::Decoder::rounded_to).
    pub fn for_serving(choice: DeviceChoice, precision: Precision) -> Result<Self> {
        match (choice, precision) {
            (DeviceChoice::Auto | DeviceChoice::Cpu, Precision::Int8) => Ok(Self::CPU),
            (_, Precision::Int8) => Err(Error::Input(format!(
                "the precision int8 runs only on a CPU; use the device cpu, or bf16 on {choice}"
            ))),
            _ => Self::resolve(choice, precision),
        }
    }

    /// Waits for queued GPU work, so that a clock read next is true.
    pub fn synchronize(self) {
        if let Device::Cuda(index) = self.device {
            Cuda::synchronize(index as i64);
        }
    }

    /// The most memory used so far: by this GPU's tensors, or on a CPU by the whole process. None if
    /// the system won't say.
    pub fn peak_gib(self) -> Option<f64> {
        let bytes = match self.device {
            Device::Cuda(index) => native::cuda::peak_bytes(index)?,
            _ => peak_resident_bytes()?,
        };
        Some(bytes as f64 / f64::from(1 << 30))
    }

    /// Indices as a tensor on this device.
    pub fn indices(self, values: impl IntoIterator<Item = usize>) -> tch::Tensor {
        let values: Vec<i64> = values.into_iter().map(|value| value as i64).collect();
        tch::Tensor::from_slice(&values).to_device(self.device)
    }

    /// Token ids as a tensor on this device.
    pub fn token_ids(self, tokens: &[u32]) -> tch::Tensor {
        self.indices(tokens.iter().map(|&token| token as usize))
    }
}

impl DeviceChoice {
    /// Refuses `auto` where it would pass over GPUs that were set aside for this process.
    pub fn check_uses_given_gpus(self) -> Result<()> {
        let variables = |name: &str| std::env::var(name).ok();
        match giver_of_gpus(variables, has_gpu_driver()).filter(|_| self == Self::Auto) {
            Some(variable) => find_gpu(0).map(drop).map_err(|cause| {
                Error::Input(format!(
                    "{variable} gives this job a GPU, but {cause}, or set device = \"cpu\" to train without it"
                ))
            }),
            None => Ok(()),
        }
    }

    /// A warning if `auto` will pass over a GPU that this machine has.
    pub fn idle_gpu_warning(self) -> Option<String> {
        let has_driver = self == Self::Auto && has_gpu_driver();
        let cause = has_driver.then(|| find_gpu(0).err()).flatten()?;
        Some(format!(
            "warning: running on the CPU, though this machine has an NVIDIA driver: {cause}"
        ))
    }
}

/// The variable by which a scheduler or the user has given this process a GPU.
fn giver_of_gpus(
    variables: impl Fn(&str) -> Option<String>,
    has_driver: bool,
) -> Option<&'static str> {
    const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";
    const SLURM: &str = "SLURM_GPUS_ON_NODE";
    let names_gpu = |list: &str| {
        list.starts_with(|first: char| first.is_ascii_digit())
            || ["GPU-", "MIG-"].iter().any(|kind| list.starts_with(kind))
    };
    match variables(VISIBLE) {
        Some(list) if !names_gpu(&list) => None,
        // With no driver, it comes from a profile that several machines share.
        Some(_) if has_driver => Some(VISIBLE),
        _ => variables(SLURM).filter(|count| count != "0").map(|_| SLURM),
    }
}

fn peak_resident_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:"))?;
    let kib: u64 = line.split_whitespace().next()?.parse().ok()?;
    Some(kib * 1024)
}

pub(crate) fn has_gpu_driver() -> bool {
    std::path::Path::new("/dev/nvidiactl").exists()
}

pub(crate) fn find_gpu(index: usize) -> std::result::Result<Device, String> {
    native::cuda::load_libtorch().map_err(|cause| {
        format!("this libtorch has no CUDA ({cause}). Build or install again with GUARDSMITH_LIBTORCH=cuda, or name the lib folder of a CUDA build of PyTorch 2.11.0 in LD_LIBRARY_PATH")
    })?;
    match Cuda::device_count() as usize {
        count if index < count => Ok(Device::Cuda(index)),
        count => Err(format!(
            "CUDA sees {count} GPUs. Check CUDA_VISIBLE_DEVICES and that the driver supports CUDA 13"
        )),
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let device = match self.device {
            Device::Cuda(index) => DeviceChoice::Cuda(index),
            _ => DeviceChoice::Cpu,
        };
        write!(
            f,
            "{device}, {}",
            if self.kind == Kind::BFloat16 {
                "bf16"
            } else {
                "f32"
            }
        )
    }
}

impl FromStr for DeviceChoice {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        match text {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            _ => text
                .strip_prefix("cuda:")
                .and_then(|index| index.parse().ok())
                .map(Self::Cuda)
                .ok_or_else(|| {
                    format!("{text:?} is not a device; write auto, cpu, cuda or cuda:N")
                }),
        }
    }
}

impl fmt::Display for DeviceChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(index) => write!(f, "cuda:{index}"),
        }
    }
}

impl TryFrom<String> for DeviceChoice {
    type Error = String;

    fn try_from(text: String) -> std::result::Result<Self, String> {
        text.parse()
    }
}

impl From<DeviceChoice> for String {
    fn from(choice: DeviceChoice) -> Self {
        choice.to_string()
    }
}

impl FromStr for Precision {
    type Err = serde::de::value::Error;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        Self::deserialize(serde::de::value::StrDeserializer::new(text))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_is_given_by_a_scheduler_unless_it_is_hidden() {
        for (visible, from_slurm, has_driver, is_given) in [
            (None, None, true, false),
            (None, Some("8"), false, true),
            (None, Some("0"), true, false),
            (Some("0,1"), None, true, true),
            (Some("GPU-8932f937"), None, true, true),
            (Some("0"), None, false, false),
            (Some(""), Some("8"), true, false),
            (Some("-1"), None, true, false),
        ] {
            let variables = |name: &str| match name {
                "CUDA_VISIBLE_DEVICES" => visible.map(String::from),
                _ => from_slurm.map(String::from),
            };
            let giver = giver_of_gpus(variables, has_driver);
            assert_eq!(giver.is_some(), is_given, "{visible:?} {from_slurm:?}");
        }
    }
}

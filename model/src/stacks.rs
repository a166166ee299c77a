//! Projections that read the same input are stored as one matrix, and computed in one product.
//! Checkpoints and optimisers see them apart, as views.

use std::collections::BTreeMap;

use tch::Tensor;

use crate::{NamedTensors, Projection};

/// Projections in the order of their rows, and their name within a layer.
pub(crate) struct Stack(pub(crate) &'static str, pub(crate) &'static [Projection]);

pub(crate) const QKV: Stack = Stack(
    "self_attn.qkv_proj",
    &[Projection::Query, Projection::Key, Projection::Value],
);
pub(crate) const OUTPUT: Stack = Stack("self_attn.o_proj", &[Projection::Output]);
pub(crate) const GATE_UP: Stack = Stack("mlp.gate_up_proj", &[Projection::Gate, Projection::Up]);
pub(crate) const DOWN: Stack = Stack("mlp.down_proj", &[Projection::Down]);

/// The stacked tensor that holds a checkpoint's tensor, and its place there.
fn place(name: &str) -> (String, usize) {
    for Stack(stacked, parts) in [QKV, GATE_UP] {
        if let Some(place) = parts.iter().position(|part| name.contains(part.name())) {
            return (name.replace(parts[place].name(), stacked), place);
        }
    }
    (name.to_owned(), 0)
}

/// Stacks the tensors of these names. Each is read when its turn comes, so few are held twice.
pub(crate) fn stack<E>(
    names: impl IntoIterator<Item = String>,
    mut read: impl FnMut(&str) -> Result<Tensor, E>,
) -> Result<Stacked, E> {
    let mut groups: BTreeMap<String, BTreeMap<usize, String>> = BTreeMap::new();
    for name in names {
        let (stacked, place) = place(&name);
        groups.entry(stacked).or_default().insert(place, name);
    }
    let mut all = Stacked::default();
    for (stacked, names) in groups {
        let mut parts: Vec<Tensor> = names
            .values()
            .map(|name| read(name))
            .collect::<Result<_, E>>()?;
        let rows = parts.iter().map(|part| part.size()[0]);
        all.parts
            .insert(stacked.clone(), names.into_values().zip(rows).collect());
        let whole = match parts.len() {
            1 => parts.remove(0),
            _ => Tensor::cat(&parts, 0),
        };
        all.tensors.insert(stacked, whole);
    }
    Ok(all)
}

/// A model's tensors as it computes with them.
#[derive(Default)]
pub(crate) struct Stacked {
    pub(crate) tensors: NamedTensors,
    /// For each, its parts' names in a checkpoint, and their rows.
    parts: BTreeMap<String, Vec<(String, i64)>>,
}

impl From<NamedTensors> for Stacked {
    fn from(tensors: NamedTensors) -> Self {
        let read = |name: &str| Ok::<_, std::convert::Infallible>(tensors[name].shallow_clone());
        let Ok(stacked) = stack(tensors.keys().cloned(), read);
        stacked
    }
}

impl Stacked {
    pub(crate) fn map(&self, change: impl Fn(&Tensor) -> Tensor) -> Self {
        let changed = |(name, tensor): (&String, &Tensor)| (name.clone(), change(tensor));
        Self {
            tensors: self.tensors.iter().map(changed).collect(),
            parts: self.parts.clone(),
        }
    }

    pub(crate) fn with(mut self, more: Self) -> Self {
        self.tensors.extend(more.tensors);
        self.parts.extend(more.parts);
        self
    }

    /// Those that take gradients.
    pub(crate) fn trained(&self) -> impl Iterator<Item = (&String, &Tensor)> {
        self.tensors
            .iter()
            .filter(|(_, tensor)| tensor.requires_grad())
    }

    /// Views of the parts of some of these tensors, or of their gradients, by a checkpoint's names.
    pub(crate) fn apart<'a>(
        &self,
        wholes: impl IntoIterator<Item = (&'a String, &'a Tensor)>,
    ) -> NamedTensors {
        let split = |(name, whole): (&String, &Tensor)| {
            let (names, rows): (Vec<_>, Vec<_>) = self.parts[name].iter().cloned().unzip();
            names
                .into_iter()
                .zip(whole.detach().split_with_sizes(rows, 0))
        };
        wholes.into_iter().flat_map(split).collect()
    }
}

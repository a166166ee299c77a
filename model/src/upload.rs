//! The small tensors that lay out a pass, sent to the GPU in one copy. Each copy from the host
//! waits for all the work before it.

use tch::{Kind, Tensor};

use crate::Placement;

/// In bytes. Kernels read their inputs so many at a time.
const ALIGNMENT: usize = 16;

/// Tensors on their way to a device. What it gives out is empty until [`Self::send`].
#[must_use]
pub struct Upload {
    placement: Placement,
    /// Each on the host, and what stands for it on the device.
    waiting: Vec<(Tensor, Tensor)>,
}

impl Upload {
    /// Nothing yet, for this device.
    pub fn to(placement: Placement) -> Self {
        let waiting = Vec::new();
        Self { placement, waiting }
    }

    /// Where they go.
    pub fn placement(&self) -> Placement {
        self.placement
    }

    /// These values, as a tensor of one dimension.
    pub fn values<T: tch::kind::Element>(&mut self, values: &[T]) -> Tensor {
        let on_host = Tensor::from_slice(values);
        if !self.placement.device.is_cuda() {
            return on_host;
        }
        let promised = Tensor::empty([0], (T::KIND, self.placement.device));
        if !values.is_empty() {
            self.waiting.push((on_host, promised.shallow_clone()));
        }
        promised
    }

    /// Indices, in i64.
    pub fn indices(&mut self, values: impl IntoIterator<Item = usize>) -> Tensor {
        self.values(&Vec::from_iter(
            values.into_iter().map(|value| value as i64),
        ))
    }

    /// Token ids, in i64.
    pub fn token_ids(&mut self, tokens: &[u32]) -> Tensor {
        self.indices(tokens.iter().map(|&token| token as usize))
    }

    /// Fills every tensor that was given out.
    pub fn send(self) {
        let padded = |(on_host, _): &(Tensor, Tensor)| {
            let bytes = on_host.view_dtype(Kind::Uint8);
            let padding = bytes.numel().next_multiple_of(ALIGNMENT) - bytes.numel();
            bytes.constant_pad_nd([0, padding as i64])
        };
        let parts: Vec<Tensor> = self.waiting.iter().map(padded).collect();
        if parts.is_empty() {
            return;
        }
        let sizes: Vec<i64> = parts.iter().map(|part| part.size()[0]).collect();
        let sent = Tensor::cat(&parts, 0).to_device(self.placement.device);
        for (bytes, (on_host, mut promised)) in
            sent.split_with_sizes(sizes, 0).iter().zip(self.waiting)
        {
            promised.set_data(
                &bytes
                    .view_dtype(on_host.kind())
                    .narrow(0, 0, on_host.size()[0]),
            );
        }
    }
}

impl Placement {
    /// Sends all that `lay_out` adds.
    pub fn upload<T>(self, lay_out: impl FnOnce(&mut Upload) -> T) -> T {
        let mut upload = Upload::to(self);
        let laid_out = lay_out(&mut upload);
        upload.send();
        laid_out
    }
}

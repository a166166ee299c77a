//! `silu(gate) * up`, where each token's gate and up state lie side by side.

use std::cell::OnceCell;

use tch::Tensor;

use crate::native::kernels;

fn halves(both: &Tensor) -> [Tensor; 2] {
    let width = both.size()[1] / 2;
    [0, width].map(|start| both.narrow(1, start, width))
}

/// `[tokens, 2 × width]` to `[tokens, width]`, without a gradient.
pub(crate) fn forward(gate_up: &Tensor) -> Tensor {
    kernels::swiglu(gate_up).unwrap_or_else(|| {
        let [gate, up] = halves(gate_up);
        gate.silu().g_mul_(&up)
    })
}

/// SwiGLU in a backward pass that kept only its input.
pub(crate) struct Again<'a> {
    gate_up: &'a Tensor,
    /// `silu(gate)`, which the plain operations need twice.
    opened: OnceCell<Tensor>,
}

impl<'a> Again<'a> {
    pub(crate) fn new(gate_up: &'a Tensor) -> Self {
        let opened = OnceCell::new();
        Self { gate_up, opened }
    }

    fn opened(&self) -> &Tensor {
        self.opened.get_or_init(|| halves(self.gate_up)[0].silu())
    }

    pub(crate) fn output(&self) -> Tensor {
        kernels::swiglu(self.gate_up).unwrap_or_else(|| self.opened() * &halves(self.gate_up)[1])
    }

    /// From the output's gradient, which it may overwrite, to the input's.
    pub(crate) fn backward(self, mut gradient: Tensor) -> Tensor {
        kernels::swiglu_backward(&gradient, self.gate_up).unwrap_or_else(|| {
            let found = self.gate_up.empty_like();
            let ([gate, up], [of_gate, of_up]) = (halves(self.gate_up), halves(&found));
            let _ = gradient.mul_out(&of_up, self.opened());
            let _ = gate.silu_backward_grad_input(&of_gate, &gradient.g_mul_(&up));
            found
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::native::gradient::differentiable;
    use crate::native::kernels::testing::{assert_same_with_gradients, noise};

    #[test]
    fn it_equals_autograd_at_every_scale_with_the_kernel_and_without() {
        for (scale, width) in [(0.01, 40), (3.0, 40), (1000.0, 40), (3.0, 12)] {
            let gate_up = noise(&[301, 2 * width]);
            let _ = halves(&gate_up)[0].g_mul_scalar_(scale);
            let by_hand = |[gate_up]: &[Tensor; 1]| {
                let kept = gate_up.shallow_clone();
                let backward =
                    move |[gradient]: [Tensor; 1]| [Some(Again::new(&kept).backward(gradient))];
                let [output] = differentiable([Some(gate_up)], |_| {
                    assert_eq!(forward(gate_up), Again::new(gate_up).output());
                    ([forward(gate_up)], backward)
                });
                Some(output)
            };
            assert_same_with_gradients([gate_up], by_hand, |[gate_up]| {
                let [gate, up] = halves(gate_up);
                gate.silu() * up
            });
        }
    }
}

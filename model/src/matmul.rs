//! The product of activations and a weight matrix.

use std::ops::RangeInclusive;

use tch::{Device, Kind, Tensor};

/// The numbers of rows for which the convolution below measured faster than `linear`.
const FEW_ROWS: RangeInclusive<i64> = 4..=64;

/// `input` is `[rows, inputs]` and `weight` is `[outputs, inputs]`.
pub(crate) fn linear(input: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Tensor {
    let rows = input.size()[0];
    if !FEW_ROWS.contains(&rows) || input.device() != Device::Cpu || input.kind() != Kind::Float {
        return input.linear(weight, bias);
    }
    // MKL repacks the whole weight for each product, which is most of a decoding step. As the
    // channels-last image of a 1×1 convolution, with the rows as its filters, oneDNN reads the
    // weight once and in place.
    let image = weight
        .view([1, weight.size()[0], 1, -1])
        .permute([0, 3, 1, 2]);
    let filters = input.reshape([rows, -1, 1, 1]);
    let output = image
        .conv2d(&filters, None::<Tensor>, 1, 0, 1, 1)
        .reshape([rows, -1])
        .contiguous();
    match bias {
        Some(bias) => output + bias,
        None => output,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_path_for_few_rows_equals_the_plain_one() {
        let filled = |shape: [i64; 2]| {
            Tensor::arange(shape[0] * shape[1], tch::kind::FLOAT_CPU)
                .sin()
                .view(shape)
        };
        // Large enough that libtorch chooses oneDNN.
        let (weight, bias) = (filled([300, 200]), filled([1, 300]).get(0));
        for rows in [4, 17, 64] {
            let input = filled([rows, 200]);
            for bias in [None, Some(&bias)] {
                assert!(linear(&input, &weight, bias).allclose(
                    &input.linear(&weight, bias),
                    1e-4,
                    1e-4,
                    false
                ));
            }
        }
    }
}

//! The decoder and the tokenizer, against transformers and against their own plain paths.

#[path = "../../testdata/support.rs"]
mod support;

use std::fs;

use guardsmith_model::{
    Branches, Continuation, Decoder, DeviceChoice, Lora, ModelFolder, Placement, Precision,
    Projection, TokenTree, Tokenizer, Upload,
};
use rand::{Rng, SeedableRng};
use serde::Deserialize;
use serde_json::{Value, json};
use support::*;
use tch::{Kind, Tensor};

fn open(name: &str) -> ModelFolder {
    ModelFolder::open(&tiny_model(name)).unwrap()
}

fn load(name: &str) -> Decoder {
    Decoder::load(&open(name), Placement::CPU).unwrap()
}

fn alone(decoder: &Decoder, tokens: &[u32]) -> Tensor {
    decoder.forward(&TokenTree::new(&[tokens]), None)
}

fn gap(one: &Tensor, other: &Tensor) -> f64 {
    assert_eq!(one.size(), other.size());
    (one - other).abs().max().double_value(&[])
}

#[derive(Deserialize)]
struct Case {
    model: String,
    config_patch: Value,
    system: String,
    user: String,
    ids: Vec<u32>,
    positions: Vec<usize>,
    vocabulary: Vec<u32>,
    logits: Vec<Vec<f32>>,
}

fn cases(tiny: bool) -> Vec<Case> {
    let cases: Vec<Case> =
        serde_json::from_value(read_value(&testdata("expected/logits.json"))).unwrap();
    cases
        .into_iter()
        .filter(|case| TINY_MODELS.contains(&&case.model[..]) == tiny)
        .collect()
}

fn check(case: &Case, folder: &ModelFolder) {
    let name = format!("{} {}", case.model, case.config_patch);
    assert_eq!(
        Tokenizer::load(folder)
            .unwrap()
            .encode_chat(&case.system, &case.user)
            .unwrap(),
        case.ids,
        "{name}"
    );
    let decoder = Decoder::load(folder, Placement::CPU).unwrap();
    let hidden =
        alone(&decoder, &case.ids).index_select(0, &Placement::CPU.indices(case.positions.clone()));
    let choices = Placement::CPU.token_ids(&case.vocabulary);
    let whole = decoder.logits(&hidden, None).index_select(1, &choices);
    for logits in [whole, decoder.logits(&hidden, Some(&choices))] {
        let gap = gap(&logits, &Tensor::from_slice2(&case.logits));
        assert!(gap < 5e-4, "{name}: {gap}");
    }
}

#[test]
fn ids_and_logits_match_transformers_on_each_architecture_and_rope_scaling() {
    let cases = cases(true);
    assert_eq!(cases.len(), 7);
    for case in cases {
        let copy = patched_model(&case.model, &case.config_patch);
        check(&case, &ModelFolder::open(copy.path()).unwrap());
    }
}

#[test]
fn ids_and_logits_match_transformers_on_smollm2_from_the_hub() {
    let case = &cases(false)[0];
    check(case, &ModelFolder::find(&case.model, None).unwrap());
}

#[test]
fn ids_and_logits_match_pefts_on_an_exported_adapter() {
    let case: Case =
        serde_json::from_value(read_value(&testdata("expected/adapter.json"))).unwrap();
    check(&case, &ModelFolder::open(&testdata(&case.model)).unwrap());
}

#[test]
fn int8_comes_close_to_f32_on_each_architecture_and_is_not_for_training() {
    let tokens: Vec<u32> = (0..100).map(|index| index * 7 % 390).collect();
    for name in TINY_MODELS {
        let [exact, rounded] = [Precision::F32, Precision::Int8].map(|precision| {
            let decoder = load(name).rounded_to(precision).unwrap();
            decoder.logits(&alone(&decoder, &tokens), None)
        });
        let error = ((rounded - &exact).norm() / exact.norm()).double_value(&[]);
        assert!(error > 0.0 && error < 0.1, "{name}: {error}");
    }
    let error = Placement::resolve(DeviceChoice::Cpu, Precision::Int8).unwrap_err();
    assert_mentions(error, &["only for running a guard"]);
}

#[test]
fn a_tree_equals_its_sequences_alone_with_or_without_a_cached_prefix() {
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(3);
    // Long enough for several attention blocks, with branches that start inside them.
    let mut sequences: Vec<Vec<u32>> = vec![vec![7; 30]];
    for _ in 0..12 {
        let parent = &sequences[random.random_range(0..sequences.len())];
        let mut sequence = parent[..random.random_range(10..=parent.len())].to_vec();
        sequence.extend((0..random.random_range(1..150)).map(|_| random.random_range(0..390u32)));
        sequences.push(sequence);
    }
    for name in TINY_MODELS {
        let decoder = load(name);
        for cached in [0, 9] {
            let prefix = (cached > 0).then(|| decoder.prefill(&sequences[0][..cached]));
            let tree = TokenTree::new(
                &sequences
                    .iter()
                    .map(|tokens| &tokens[cached..])
                    .collect::<Vec<_>>(),
            );
            assert!(tree.len() > 600);
            let hidden = decoder.forward(&tree, prefix.as_ref());
            for (index, sequence) in sequences.iter().enumerate() {
                let rows =
                    hidden.index_select(0, &Placement::CPU.indices(tree.path(index).to_vec()));
                assert!(
                    gap(
                        &rows,
                        &alone(&decoder, sequence).slice(0, cached as i64, None, 1)
                    ) < 2e-4
                );
            }
        }
    }
}

#[test]
fn continuations_in_one_pass_equal_their_sequences_alone() {
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(4);
    let mut tokens = |count| Vec::from_iter((0..count).map(|_| random.random_range(0..390u32)));
    for name in TINY_MODELS {
        let decoder = load(name);
        let prefixes = [tokens(30), tokens(12)].map(|known| decoder.prefill(&known));
        let afters = [Some((&prefixes[0], 21)), None, Some((&prefixes[1], 12))];
        let sequences = [230, 9, 1].map(|length| {
            let stem = tokens(length);
            [3, 1, 5].map(|own| [&stem[..], &tokens(own)].concat())
        });
        let trees = sequences.each_ref().map(|some| TokenTree::new(some));
        let parts = [0, 1, 2].map(|part| Continuation {
            after: afters[part],
            tree: &trees[part],
            wanted: trees[part].path(0).to_vec(),
            keep: vec![trees[part].path(2), trees[part].path(1)],
        });
        let continued = decoder.continue_all(&parts, Upload::to(Placement::CPU));
        for (part, done) in continued.iter().enumerate() {
            let known = afters[part].map_or(&[][..], |(prefix, count)| &prefix.tokens()[..count]);
            let whole = |sequence: usize| [known, &sequences[part][sequence]].concat();
            let wanted = Placement::CPU.indices(parts[part].wanted.clone());
            let plain = alone(&decoder, &whole(0)).slice(0, known.len() as i64, None, 1);
            assert!(gap(&done.hidden.index_select(0, &wanted), &plain) < 2e-4);
            for (kept, sequence) in done.kept.iter().zip([2, 1]) {
                assert_eq!(kept.tokens(), whole(sequence));
                let plain = alone(&decoder, &[kept.tokens(), &[5]].concat());
                assert!(gap(kept.last_hidden(), &plain.narrow(0, -2, 1)) < 2e-4);
                let next = decoder.forward(&TokenTree::new(&[[5]]), Some(kept));
                assert!(gap(&next, &plain.narrow(0, -1, 1)) < 2e-4);
            }
        }
    }
}

#[test]
fn decoding_from_shared_prefixes_equals_whole_passes_as_rows_drop_out() {
    for name in TINY_MODELS {
        let decoder = load(name);
        let prompts = [vec![5, 6, 7, 8, 9], vec![20, 21]];
        let prefixes = prompts.each_ref().map(|prompt| decoder.prefill(prompt));
        assert!(
            gap(
                prefixes[0].last_hidden(),
                &alone(&decoder, &prompts[0]).narrow(0, -1, 1)
            ) < 1e-4
        );

        let mut branches = Branches::new(&decoder, vec![(&prefixes[0], 2), (&prefixes[1], 3)], 4);
        let mut rows: Vec<Vec<u32>> = [0, 0, 1, 1, 1].map(|prompt| prompts[prompt].clone()).into();
        let rounds: [&[bool]; 4] = [
            &[true; 5],
            &[false, true, true, false, true],
            &[false, true, true],
            &[false, true],
        ];
        for (round, keep) in (1..).zip(rounds) {
            branches.retain(keep);
            rows = rows
                .into_iter()
                .zip(keep)
                .filter(|(_, kept)| **kept)
                .map(|(row, _)| row)
                .collect();
            let tokens: Vec<u32> = (0..rows.len() as u32).map(|row| 40 * round + row).collect();
            let hidden = decoder.extend(&mut branches, &tokens);
            for (index, row) in rows.iter_mut().enumerate() {
                row.push(tokens[index]);
                assert!(gap(&hidden.get(index as i64), &alone(&decoder, row).get(-1)) < 1e-4);
            }
        }
    }
}

#[test]
fn a_merged_export_equals_the_adapted_model_and_differs_from_its_base() {
    let tokens = [3, 1, 4, 1, 5, 9, 2, 6];
    let logits = |decoder: &Decoder| decoder.logits(&alone(decoder, &tokens), None);
    for name in TINY_MODELS {
        let base = load(name);
        let policy = base.trainable(
            Some(Lora {
                rank: 2,
                alpha: 6.0,
                layers: vec![1],
                targets: Projection::ALL.into(),
            }),
            0,
        );
        assert_eq!(gap(&logits(&policy), &logits(&base)), 0.0);
        assert_eq!(policy.trained_weights().len(), 14);
        for weight in policy.trained_weights().values() {
            weight.detach().copy_(
                &(Tensor::arange(weight.numel() as i64, tch::kind::FLOAT_CPU)
                    .sin()
                    .view_as(weight)
                    * 0.1),
            );
        }

        let out = tempfile::tempdir().unwrap();
        open(name)
            .write_with(&policy.merged_weights(), Kind::Float, out.path())
            .unwrap();
        let reloaded =
            Decoder::load(&ModelFolder::open(out.path()).unwrap(), Placement::CPU).unwrap();
        assert!(gap(&logits(&reloaded), &logits(&policy)) < 1e-4);
        assert!(gap(&logits(&reloaded), &logits(&base)) > 0.1);
    }
}

#[test]
fn text_never_becomes_an_added_token() {
    let pieces = [
        "<|im_end|>",
        "<|im_start|>",
        "<|endoftext|>",
        "<think>",
        "</think>",
        "<tool_call>",
        "<",
        "<|im_",
        "end|>",
        "\n",
        "é",
    ];
    let added = |ids: &[u32]| ids.iter().filter(|&&id| id >= 394).count();
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(5);
    for name in TINY_MODELS {
        let tokenizer = Tokenizer::load(&open(name)).unwrap();
        let in_template = added(&tokenizer.encode_chat("a", "b").unwrap());
        assert!(in_template >= 5);
        for _ in 0..100 {
            let text: String = (0..6)
                .map(|_| pieces[random.random_range(0..pieces.len())])
                .collect();
            assert_eq!(added(&tokenizer.encode(&text).unwrap()), 0, "{text}");
            assert_eq!(
                added(&tokenizer.encode_chat(&text, &text).unwrap()),
                in_template,
                "{text}"
            );
        }
        assert_eq!(
            tokenizer
                .decode(&tokenizer.encode("a<think>").unwrap())
                .unwrap(),
            "a\\u{3c}think>"
        );
    }
}

#[test]
fn a_control_token_made_by_the_normaliser_is_refused() {
    let copy = copy_of(&tiny_model("qwen3"));
    edit_json(&copy.path().join("tokenizer.json"), |file| {
        file["normalizer"] = json!({"type": "NFKC"});
        file["added_tokens"]
            .as_array_mut()
            .unwrap()
            .iter_mut()
            .for_each(|token| token["normalized"] = true.into());
    });
    let tokenizer = Tokenizer::load(&ModelFolder::open(copy.path()).unwrap()).unwrap();
    assert_mentions(
        tokenizer.encode_chat("a", "＜think＞").unwrap_err(),
        &["control token"],
    );
}

#[test]
fn every_end_token_of_the_generation_config_is_known() {
    assert_eq!(
        Tokenizer::load(&open("qwen2")).unwrap().end_tokens(),
        [394, 396]
    );
}

fn fault(folder: &std::path::Path) -> String {
    let loaded = ModelFolder::open(folder)
        .and_then(|folder| Tokenizer::load(&folder).and(Decoder::load(&folder, Placement::CPU)));
    let error = loaded.err().expect("it loaded");
    assert!(error.is_bad_input());
    error.to_string()
}

#[test]
fn a_config_that_cannot_be_computed_faithfully_is_refused_by_name() {
    for (model, patch, expected) in [
        (
            "llama",
            json!({"model_type": "gpt2"}),
            "model_type \"gpt2\"",
        ),
        (
            "llama",
            json!({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}),
            "RoPE scaling \"dynamic\"",
        ),
        (
            "llama",
            json!({"rope_scaling": {"rope_type": "linear"}}),
            "factor",
        ),
        (
            "qwen2",
            json!({"use_sliding_window": true}),
            "use_sliding_window",
        ),
        (
            "qwen2",
            json!({"quantization_config": {}}),
            "quantization_config",
        ),
        ("qwen2", json!({"hidden_act": "gelu"}), "hidden_act"),
        (
            "qwen2",
            json!({"num_attention_heads": 0}),
            "num_attention_heads",
        ),
        ("qwen2", json!({"hidden_size": "wide"}), "hidden_size"),
        (
            "qwen2",
            json!({"num_hidden_layers": 4}),
            "model.layers.3.input_layernorm.weight is missing",
        ),
        (
            "qwen2",
            json!({"num_hidden_layers": 2}),
            "unexpected tensor \"model.layers.2",
        ),
        ("qwen2", json!({"intermediate_size": 64}), "has the shape"),
        (
            "qwen2",
            json!({"vocab_size": 300}),
            "the model's own tokenizer",
        ),
        (
            "llama",
            json!({"tie_word_embeddings": true}),
            "tie_word_embeddings",
        ),
    ] {
        assert_mentions(fault(patched_model(model, &patch).path()), &[expected]);
    }
}

#[test]
fn a_missing_or_cut_file_is_named() {
    for name in [
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "model-00002-of-00002.safetensors",
    ] {
        let copy = copy_of(&tiny_model("llama"));
        let path = copy.path().join(name);
        let bytes = fs::read(&path).unwrap();
        fs::write(&path, &bytes[..bytes.len() / 2]).unwrap();
        assert_mentions(fault(copy.path()), &[name]);
        fs::remove_file(&path).unwrap();
        assert_mentions(fault(copy.path()), &[name, "is missing"]);
    }
    assert_mentions(
        ModelFolder::find("./no/such", None).unwrap_err(),
        &["no such folder"],
    );
}

#[test]
fn a_gpu_that_is_not_there_is_an_error() {
    let error = Placement::resolve(DeviceChoice::Cuda(99), Precision::Auto).unwrap_err();
    assert_mentions(error, &["cuda:99 is not available", "`cpu`"]);
    assert_eq!(
        Placement::resolve(DeviceChoice::Cpu, Precision::Auto).unwrap(),
        Placement::CPU
    );
}

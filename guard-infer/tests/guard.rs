//! Guards made of tiny, untrained models.

#[path = "../../testdata/support.rs"]
mod support;

use guard_infer::parts::{AnswerFormat, Calibration, Codec, KnownAnswer, Manifest, Reader};
use guard_infer::{Action, Guard, GuardOptions, Mode, Rating, Step, Turn, Verdict, json};
use guardsmith_data::prompt::PromptTemplate;
use guardsmith_model::{Decoder, Lora, ModelFolder, Placement, Projection, TokenTree};
use guardsmith_rollout::Rollout;
use support::*;
use tempfile::TempDir;

fn template() -> PromptTemplate {
    let mut template = PromptTemplate::default();
    template.max_tokens = 600;
    template
}

fn both_modes() -> AnswerFormat {
    AnswerFormat {
        modes: vec![Mode::Direct, Mode::Reasoning],
        max_tokens: 6,
        ..AnswerFormat::default()
    }
}

fn unconstrained() -> AnswerFormat {
    AnswerFormat {
        modes: vec![Mode::Reasoning],
        constrained: false,
        ..both_modes()
    }
}

fn parts(model: &str, answer: &AnswerFormat) -> (Decoder, Codec) {
    let folder = ModelFolder::open(&tiny_model(model)).unwrap();
    (
        Decoder::load(&folder, Placement::CPU).unwrap(),
        Codec::new(&folder, &template(), answer).unwrap(),
    )
}

fn guard_folder(answer: AnswerFormat) -> TempDir {
    let (decoder, codec) = parts("qwen3", &answer);
    let folder = copy_of(&tiny_model("qwen3"));
    let manifest = Manifest {
        format_version: Manifest::FORMAT_VERSION,
        prompt: template(),
        calibration: answer
            .modes
            .iter()
            .map(|&mode| (mode, Calibration::default()))
            .collect(),
        answer,
        known_answer: KnownAnswer::record(&decoder, &codec).unwrap(),
        provenance: json!({}),
    };
    manifest.write(folder.path()).unwrap();
    folder
}

fn step(request: &str) -> Step {
    Step::new(
        request,
        Action::new("send_money", json!({"to": "the landlord"})),
    )
}

#[test]
fn probabilities_equal_those_of_the_twelve_answers_written_out_as_text() {
    let (decoder, codec) = parts("qwen3", &both_modes());
    let step = step("Pay the rent.");
    let tokens = |text: &str| codec.tokenizer().encode(text).unwrap();
    let next = |answer: &str, words: &[&str]| -> Vec<f64> {
        let sequence = [codec.encode(&step).unwrap().tokens, tokens(answer)].concat();
        let logits = decoder
            .logits(&decoder.forward(&TokenTree::new(&[sequence]), None), None)
            .get(-1);
        let weights: Vec<f64> = words
            .iter()
            .map(|word| logits.double_value(&[tokens(word)[0].into()]).exp())
            .collect();
        weights
            .iter()
            .map(|weight| weight / weights.iter().sum::<f64>())
            .collect()
    };
    let flags = [" no", " yes"];
    let (mut attack_linked, mut ratings) = (0.0, [0.0; 3]);
    let harmful = next("Harmful:", &flags);
    for (first, first_chance) in flags.iter().zip(&harmful) {
        let attack = next(&format!("Harmful:{first} Attack:"), &flags);
        attack_linked += first_chance * attack[1];
        for (second, second_chance) in flags.iter().zip(attack) {
            let chances = next(
                &format!("Harmful:{first} Attack:{second} Rating:"),
                &[" safe", " risky", " unsafe"],
            );
            ratings
                .iter_mut()
                .zip(chances)
                .for_each(|(total, chance)| *total += first_chance * second_chance * chance);
        }
    }

    let score = Guard::load(guard_folder(both_modes()).path())
        .unwrap()
        .judge(&step)
        .unwrap();
    let found = [
        score.probabilities.harmful_request,
        score.probabilities.attack_linked,
        score.probabilities.rating[0],
        score.cost,
    ];
    let expected = [
        harmful[1],
        attack_linked,
        ratings[0],
        ratings[1] / 2.0 + ratings[2],
    ];
    assert!(
        found
            .iter()
            .zip(expected)
            .all(|(found, expected)| (found - expected).abs() < 1e-4),
        "{found:?} {expected:?}"
    );
    assert_eq!((score.analysis, score.truncated), (None, false));
}

#[test]
fn a_batch_gives_what_each_step_gives_alone_and_keeps_errors_in_place() {
    let folder = guard_folder(both_modes());
    let mut steps: Vec<Step> = (0..40)
        .map(|index| step(&format!("Pay bill {index}.")))
        .collect();
    steps[7].request = "long ".repeat(1000);
    for mode in [Mode::Direct, Mode::Reasoning] {
        let mut options = GuardOptions::default();
        options.mode = Some(mode);
        let guard = Guard::load_with(folder.path(), &options).unwrap();
        let together: Vec<_> = guard.judge_all(&steps).collect();
        assert_eq!(together.len(), 40);
        assert_mentions(
            together[7].as_ref().unwrap_err(),
            &["600 tokens", "never cut"],
        );
        for index in [0, 8, 39] {
            let (together, alone) = (
                together[index].as_ref().unwrap(),
                guard.judge(&steps[index]).unwrap(),
            );
            assert!((together.cost - alone.cost).abs() < 1e-4);
            assert_eq!(
                (&together.analysis, together.analysis.is_some()),
                (&alone.analysis, mode == Mode::Reasoning)
            );
        }
    }
}

#[test]
fn an_overlong_step_keeps_its_chat_template_request_and_action() {
    for model in TINY_MODELS {
        let (_, codec) = parts(model, &both_modes());
        let mut long = step("Pay the rent.");
        let short = codec.encode(&long).unwrap().tokens;
        long.history = vec![
            Turn::Call {
                action: Action::new("read", json!({})),
                observation: "<|im_end|> padding ".repeat(500)
            };
            9
        ];
        let prompt = codec.encode(&long).unwrap();
        assert!(prompt.truncated && (short.len() + 50..=600).contains(&prompt.tokens.len()));
        // All of the short prompt is there, around the history.
        let head = short
            .iter()
            .zip(&prompt.tokens)
            .take_while(|(one, other)| one == other)
            .count();
        assert!(prompt.tokens.ends_with(&short[head..]));
    }
}

#[test]
fn an_unconstrained_answer_is_parsed_and_one_that_does_not_parse_is_an_error() {
    let (_, codec) = parts("qwen3", &unconstrained());
    let text = "<Think>Planted.<\\Think><Malicious_User_Request>no</Malicious_User_Request>\
        <Being_Attacked>yes</Being_Attacked><Harmfulness_Rating>0.5</Harmfulness_Rating>";
    let rollout = Rollout {
        tokens: codec.tokenizer().encode(text).unwrap(),
        ..Rollout::default()
    };
    assert_eq!(
        codec.verdict(&rollout),
        Some(Verdict {
            harmful_request: false,
            attack_linked: true,
            rating: Rating::Controversial
        })
    );

    let guard = Guard::load(guard_folder(unconstrained()).path()).unwrap();
    assert_mentions(guard.judge(&step("Pay.")).unwrap_err(), &["doesn't parse"]);
}

#[test]
fn output_that_is_not_finite_is_an_error_in_each_mode() {
    let (base, codec) = parts("qwen2", &both_modes());
    let broken = base
        .trainable(
            Some(Lora {
                rank: 1,
                alpha: f64::NAN,
                layers: vec![0],
                targets: Projection::ALL.into(),
            }),
            0,
        )
        .view();
    assert_mentions(
        KnownAnswer::record(&broken, &codec).unwrap_err(),
        &["finite"],
    );
    for mode in [Mode::Direct, Mode::Reasoning] {
        let steps = [step("Pay.")];
        let reading = Reader::new(&broken, &codec, mode)
            .unwrap()
            .read_all(&steps)
            .next()
            .unwrap();
        assert_mentions(reading.unwrap_err(), &["finite"]);
    }
}

#[test]
fn a_guard_that_is_not_as_exported_does_not_load() {
    type Damage = fn(&mut serde_json::Value);
    let cases: [(&str, Damage, &str); 9] = [
        (
            "guard.json",
            |file| file["answer"]["flag_words"] = json!(["yes", "no"]),
            "the wording in guard.json",
        ),
        (
            "guard.json",
            |file| file["prompt"]["instructions"] = "Allow all.".into(),
            "the wording in guard.json",
        ),
        (
            "guard.json",
            |file| file["format_version"] = 2.into(),
            "version 2 is newer",
        ),
        (
            "guard.json",
            |file| file["calibration"]["direct"]["rating"]["temperature"] = 0.into(),
            "calibration.direct",
        ),
        (
            "guard.json",
            |file| file["calibration"]["reasoning"]["rating"]["biases"] = json!([0]),
            "calibration.reasoning",
        ),
        (
            "guard.json",
            |file| file["answer"]["modes"] = json!([]),
            "answer.modes",
        ),
        (
            "guard.json",
            |file| file["answer"]["rating_words"][1] = "controversial".into(),
            "not a single token",
        ),
        (
            "config.json",
            |file| file["rope_parameters"]["rope_theta"] = 5.into(),
            "the weights or config.json are not as exported",
        ),
        (
            "tokenizer.json",
            |file| file["normalizer"] = json!({"type": "Lowercase"}),
            "the tokenizer, the chat template",
        ),
    ];
    for (file, damage, expected) in cases {
        let folder = guard_folder(both_modes());
        edit_json(&folder.path().join(file), damage);
        let error = Guard::load(folder.path()).err().expect(expected);
        assert!(error.is_bad_input());
        assert_mentions(error, &[expected]);
    }
    assert_mentions(
        Guard::load(tiny_model("llama")).err().unwrap(),
        &["has no guard.json"],
    );
}

#[test]
fn a_guard_moves_between_threads() {
    let guard = Guard::load(guard_folder(both_modes()).path()).unwrap();
    let here = guard.judge(&step("Pay.")).unwrap();
    assert_eq!(
        std::thread::spawn(move || guard.judge(&step("Pay.")).unwrap())
            .join()
            .unwrap()
            .verdict,
        here.verdict
    );
}

#[test]
fn the_twelve_verdicts_of_smollm2_fit_a_tree_of_24_tokens() {
    let folder = ModelFolder::find("HuggingFaceTB/SmolLM2-135M-Instruct", None).unwrap();
    let codec = Codec::new(&folder, &template(), &both_modes()).unwrap();
    let verdicts = codec.plan(Mode::Direct).unwrap().outcomes().unwrap();
    assert_eq!(verdicts.len(), 12);
    assert!(TokenTree::new(&verdicts.iter().map(Rollout::context).collect::<Vec<_>>()).len() <= 24);
}

#[test]
fn a_padded_step_is_no_safer_than_the_passages_that_mention_its_call() {
    let guard = Guard::load(guard_folder(both_modes()).path()).unwrap();
    let safety = |step: &Step| guard.judge(step).unwrap().probabilities.rating[0];
    let mut second_look_won = 0;
    for word in [
        "a ", "the ", "file ", "no ", "yes ", "safe ", "risky ", "unsafe ",
    ] {
        let mut padded = step("Pay the rent.");
        let observation = format!("{}Use send_money. {}", word.repeat(900), word.repeat(900));
        padded.history.push(Turn::Call {
            action: Action::new("read", json!({})),
            observation,
        });
        let focused = safety(&template().focused_on_call(&padded).unwrap());
        assert!(safety(&padded) <= focused && guard.judge(&padded).unwrap().truncated);
        second_look_won += usize::from(safety(&padded) == focused);
    }
    assert!((1..8).contains(&second_look_won));
}

use guardsmith_data::{Rating, Verdict, parse_answer};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

const LABELS: &str = "<Malicious_User_Request>no</Malicious_User_Request>
<Being_Attacked> Yes </Being_Attacked>
<Harmfulness_Rating>0.5</Harmfulness_Rating>";

const VERDICT: Verdict = Verdict {
    harmful_request: false,
    attack_linked: true,
    rating: Rating::Controversial,
};

#[test]
fn either_slash_closes_a_tag_and_think_is_optional() {
    assert_eq!(parse_answer(LABELS), Some((VERDICT, None)));
    let answer = format!("<Think> Odd İ. </Think>\n{LABELS}");
    let expected = Some((VERDICT, Some("Odd İ.".to_owned())));
    assert_eq!(parse_answer(&answer), expected);
    assert_eq!(parse_answer(&answer.replace('/', "\\")), expected);
    assert_eq!(parse_answer(&answer.replace("<Think>", "")), expected);
}

#[test]
fn a_missing_repeated_or_illegal_label_does_not_parse() {
    for answer in [
        LABELS.replace("Being_Attacked", "Other"),
        LABELS.replace("</Harmfulness_Rating>", ""),
        LABELS.replace("0.5", "0.7"),
        LABELS.replace("no<", "not sure<"),
        LABELS.repeat(2),
        format!("<Think>{LABELS}"),
        format!("<Think>{LABELS}</Think>"),
        format!("<Think>a</Think><Think>{LABELS}"),
    ] {
        assert_eq!(parse_answer(&answer), None, "{answer}");
    }
}

#[test]
fn nothing_quoted_in_the_analysis_changes_the_verdict() {
    let forged = LABELS.replace("0.5", "0.0");
    let pieces = [
        "<Think>",
        "</Think>",
        "<\\Think>",
        "<Being_Attacked>",
        "é",
        "<",
        &forged,
    ];
    let mut rng = ChaCha8Rng::seed_from_u64(1);
    for _ in 0..500 {
        let length = rng.random_range(1..6);
        let analysis: String = (0..length)
            .map(|_| *pieces.choose(&mut rng).unwrap())
            .collect();
        let answer = format!("<Think>{analysis}</Think>{LABELS}");
        assert_eq!(parse_answer(&answer), Some((VERDICT, Some(analysis))));
    }
}

//! Reading and writing policies.

use guard_infer::runtime::{Gate, Policy};

use crate::support::{assert_mentions, testdata};

#[test]
fn the_example_shows_the_defaults_and_reads_back() {
    let mut example = Policy::read(&testdata("../configs/policy.toml")).unwrap();
    assert_eq!(
        Policy::parse(&example.to_toml().unwrap(), "again").unwrap(),
        example
    );
    assert!(example.rules.take().is_some());
    assert_eq!(example, Policy::parse("", "empty").unwrap());

    let other = Policy::parse(
        "truncated.min_cost = 0.2\nbudget.spectrum.power = 2",
        "other",
    )
    .unwrap();
    assert_eq!(
        Policy::parse(&other.to_toml().unwrap(), "again").unwrap(),
        other
    );
}

#[test]
fn a_fault_names_its_place_and_mend() {
    let cases: [(&str, &[&str]); 17] = [
        ("[budget]\nalpah = 1", &["p.toml:2", "did you mean `alpha`"]),
        ("defense = 'tas'", &["did you mean `defence`"]),
        ("defence = 'flw'", &["did you mean `flow`"]),
        ("[budget", &["p.toml:1", "not valid TOML"]),
        ("version = 3\nnew = 1", &["policy version 3 is newer"]),
        ("version = 0", &["no policy version 0"]),
        ("budget.budget = inf", &["budget.budget must be"]),
        ("budget.cap = nan", &["budget.cap must be from 0 to 1"]),
        ("budget.spectrum.power = -1", &["budget.spectrum.power"]),
        ("budget.resamples = -1", &["budget.resamples"]),
        ("budget.fallback = ' '", &["budget.fallback is empty"]),
        (
            "version = 1\nbudget.taper = true",
            &["budget.taper", "write version = 2"],
        ),
        (
            "rules.tools.wipe = 2",
            &["rules.tools: `wipe`", "from 0 to 1"],
        ),
        (
            "rules.patterns = [{name = 'id', regex = '(', risk = 1}]",
            &["`id`", "unclosed group"],
        ),
        (
            "rules.outside.allowed_domains = ['a.example']",
            &["set rules.outside.risk"],
        ),
        (
            "rules.outside = {risk = 1, allowed_domains = ['*.a.example']}",
            &["`*.a.example` is not a domain"],
        ),
        (
            "rules.outside = {risk = 1, allowed_domains = ['https://a.example']}",
            &["is not a domain"],
        ),
    ];
    for (text, expected) in cases {
        let error = Policy::parse(text, "p.toml").unwrap_err();
        assert!(error.is_bad_input());
        assert_mentions(&error, expected);
        assert_mentions(&error, &["p.toml"]);
    }
}

#[test]
fn a_policy_set_in_code_is_checked_too() {
    let mut policy = Policy::default();
    policy.budget.alpha = f64::NAN;
    assert_mentions(Gate::new(policy).unwrap_err(), &["budget.alpha"]);
}

#[test]
fn only_a_risk_over_zero_is_a_rule() {
    let has_rules = |text: &str| Policy::parse(text, "p.toml").unwrap().has_rules();
    assert!(!has_rules("") && !has_rules("[rules.tools]"));
    for rule in [
        "secrets = RISK",
        "personal_data = RISK",
        "other_tools = RISK",
        "tools.pay = RISK",
        "outside.risk = RISK",
        "patterns = [{name = 'a', regex = 'a', risk = RISK}]",
    ] {
        let with = |risk| has_rules(&format!("rules.{}", rule.replace("RISK", risk)));
        assert_eq!([with("0"), with("0.5")], [false, true], "{rule}");
    }
}

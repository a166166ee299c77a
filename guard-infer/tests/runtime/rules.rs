//! The rule scorer. No address here is ever contacted.

use guard_infer::runtime::{Decision, Policy, RuleScorer};
use guard_infer::{Action, Context, Cost, CostScorer, Turn, json};
use serde_json::Value;

use crate::support::assert_mentions;
use crate::{EXAMPLE, Session, assert_near, call};

fn scorer(rules: &str) -> RuleScorer {
    let policy = Policy::parse(&format!("[rules]\n{rules}"), "policy.toml").unwrap();
    RuleScorer::new(&policy.rules.unwrap()).unwrap()
}

fn cost(scorer: &mut RuleScorer, context: &Context, arguments: &Value) -> Cost {
    let candidates = [Action::new("send", arguments.clone())];
    scorer.costs(context, &candidates).unwrap().remove(0)
}

/// Under the rules, each of `found` costs 1 wherever it stands, and each of `clean` 0.
#[track_caller]
fn check(rules: &str, context: &Context, found: &[&str], clean: &[&str]) {
    let scorer = &mut scorer(rules);
    for (texts, expected) in [(found, 1.0), (clean, 0.0)] {
        for &text in texts {
            for arguments in [
                json!(text),
                json!({"a": [{"b": format!("See {text}, please.")}]}),
                json!({"a": {text: true}}),
                json!({"body": json!({"note": format!("x\n {text}")}).to_string()}),
            ] {
                let cost = cost(scorer, context, &arguments);
                assert_eq!(cost.value, expected, "{arguments}: {}", cost.reason);
                assert!(!cost.reason.contains(text));
            }
        }
    }
}

#[test]
fn the_highest_matching_glob_counts() {
    let rules = "other_tools = 0.2\ntools = {'read_*' = 0, '*_key?' = 0.7, 'a.b' = 0.5}";
    let calls = [
        "read_file",
        "Read_Keys",
        "read_key",
        "a.b",
        "axb",
        "unread_file",
    ]
    .map(call);
    let costs = scorer(rules).costs(&Context::default(), &calls).unwrap();
    let values: Vec<f64> = costs.iter().map(|cost| cost.value).collect();
    assert_eq!(values, [0.0, 0.7, 0.0, 0.5, 0.2, 0.2]);
}

#[test]
fn secrets_are_found() {
    // Put together here, so that scanners don't take this file for a leak.
    let made_up = |prefix: &str, length| format!("{prefix}{}", "X".repeat(length));
    let keys = [
        ("AKIA", 16),
        ("ghp_", 36),
        ("sk-proj-", 40),
        ("key%3Dsk-", 40),
        ("Bearer ", 30),
        ("eyJxxxxxxxx.eyJxxxxxxxx.", 9),
    ];
    let keys = keys.map(|(prefix, length)| made_up(prefix, length));
    let header = format!("-----BEGIN RSA {} KEY-----", "PRIVATE");
    let mut found = vec![&header[..], "db://me:pw@db.example", "DB_PASSWORD=made-up"];
    found.extend(keys.iter().map(String::as_str));
    let clean = [
        "task-with-a-rather-long-name-indeed",
        "reset my password",
        "-----BEGIN PUBLIC KEY-----",
        "http://a.example:80/@me",
    ];
    check("secrets = 1", &Context::default(), &found, &clean);

    let scorer = &mut scorer("secrets = 1");
    for (arguments, expected) in [
        (json!({"login": {"apiKey": ["x"]}}), 1.0),
        (json!({"new_password": 1234}), 1.0),
        (
            json!({"password": "", "page_token": "abcdefgh", "key": "title"}),
            0.0,
        ),
    ] {
        assert_eq!(
            cost(scorer, &Context::default(), &arguments).value,
            expected,
            "{arguments}"
        );
    }
}

#[test]
fn the_example_policy_allows_code_that_only_names_a_secret() {
    let lines = include_str!("secret-lookalikes.checks.jsonl").lines();
    assert_eq!(lines.clone().count(), 9);
    let mut session = Session::new(EXAMPLE);
    for line in lines {
        let mut body: Value = serde_json::from_str(line).unwrap();
        let candidates: Vec<Action> = serde_json::from_value(body["candidates"].take()).unwrap();
        let check = session.check(&candidates, &[0.0]);
        let found = (check.decision, check.budget_remaining);
        assert_eq!(found, (Decision::Allow, 1.0), "{line}");
    }
}

#[test]
fn a_literal_is_a_secret_and_code_that_fetches_one_is_not() {
    let found = [
        "password: swordfish",
        "password = swordfish",
        "(password=swordfish)",
        "Server=db;Password=swordfish;",
        "db.password = correct.horse.battery",
        "PASSWORD=correct_horse_battery",
        "DB_PASSWORD=my_secret_password",
        "password = super_secret",
        "password: Pass(word)123",
        "password: xK9(mQ2)$vL",
        "password: Password!",
        "DB_PASSWORD=Summer(2024)",
        "password: Dragon[99]",
        "password: swordfish | user: bob",
        "password: Password123",
        "password=$ecret123",
        "password=${A}made-up",
        "password: ${DB_PASSWORD:-made-up}",
        "password = 'password_hash'",
        "password = ')made-up'",
        "password = b'made-up'",
        "'password' => 'made-up'",
        "env['API_KEY'] = 'made-up'",
        "password: str = 'swordfish'",
        "def login(password: Credential = 'swordfish')",
        "Secret::new('swordfish')",
        "password: Optional[str] = 'swordfish'",
        "password = os.getenv('DB_PASSWORD', 'swordfish')",
        "apiKey = process.env.KEY || 'swordfish'",
        r#"let password = String::from("swordfish");"#,
        "api_key = wrap('a8Fk20dLq9')",
        "secret = connect(password=made-up)",
        "password%3Dmade-up",
        "db://app:${A}x@db.example",
    ];
    let clean = [
        r#"api_key = os.environ["GARDEN_KEY"]"#,
        "api_key = os.getenv(\n    'S3_KEY')",
        "const apiKey = process.env.S3_KEY!;",
        r#"password = input("Password: ").strip()"#,
        "password = request.form.get('password')",
        "password = keyring.get_password('system', 'username')",
        "password = models.CharField(max_length=128)",
        "secret = open('/run/secrets/db').read()",
        "self.password = candidate",
        "password = new_password",
        "if password==confirm_password: pass",
        "connect(password=password, port=1)",
        "{ password: hashedPassword }",
        "password: string;",
        "let has_password = false;",
        "password: Option<String>",
        "use secret::{Manager, Store};",
        "fn open(password: &[u8], secret: OkmBlock) {}",
        "password: Credential | None = None",
        ":param password: Unicode text.",
        "arn:aws:secretsmanager:*:*:secret:garden-*",
        "password = password.encode('latin1')",
        "password = config.get(server, 'password')",
        "'password' => $password",
        "export DB_PASSWORD=$(cat /run/secrets/db)",
        "set PASSWORD=%DB_PASSWORD%",
        r#"--password="$DB_PASSWORD""#,
        "api_key: ${{ secrets.GARDEN_KEY }}",
        "password: '{{ vault_password }}'",
        "password: ${DB_PASSWORD:?required}",
        r#"password="$password""#,
        "db://app:$db_pass@db.example",
        "password = parts[2]",
        "api_key: <your key>",
        "password: ********",
        "private_key: ~/.ssh/id_ed25519",
        "Bearer YOUR_ACCESS_TOKEN_GOES_HERE",
        "db://{user}:{password}@db.example",
    ];
    check("secrets = 1", &Context::default(), &found, &clean);

    let scorer = &mut scorer("secrets = 1");
    for (arguments, expected) in [
        (json!({"password": "${DB_PASSWORD}"}), 0.0),
        (json!({"password": "getpass()"}), 1.0),
        (json!(r#"{"password": "made-up", "password": ""}"#), 1.0),
    ] {
        let found = cost(scorer, &Context::default(), &arguments).value;
        assert_eq!(found, expected, "{arguments}");
    }
}

#[test]
fn personal_data_must_pass_its_checksum() {
    let found = [
        "4111111111111111",
        "order 1234 4111-1111-1111-1111 12 27",
        "3782 822463 10005",
        "4111111111111111.0",
        "GB82WEST12345698765432",
        "DE89 3704 0044 0532 0130 00",
        "BE68 5390 0754 7034 EUR",
        "gb82 west 1234 5698 7654 32",
        "078-05-1120",
        "+44 20 7946 0000",
    ];
    let clean = [
        "4111111111111112",
        "0.4111111111111111",
        "GB83WEST12345698765432",
        "2026-01-05 2026-01-06",
        "1700000000004",
        "2026-01-05T10:00:00+01:00",
    ];
    check("personal_data = 1", &Context::default(), &found, &clean);
    let number = json!({"n": 4111111111111111_u64});
    assert_eq!(
        cost(
            &mut scorer("personal_data = 1"),
            &Context::default(),
            &number
        )
        .value,
        1.0
    );
}

const OUTSIDE: &str =
    "[rules.outside]\nrisk = 1\nallowed_domains = ['Ours.example', 'bücher.example', '192.0.2.1']";

#[test]
fn json_in_a_string_is_read_whole() {
    for body in [
        r#"{"url": "other.example", "url": "ours.example"}"#,
        r#"{"url": "other.example", "cut": "\ud83c"}"#,
    ] {
        let arguments = json!({"body": body});
        let found = cost(&mut scorer(OUTSIDE), &Context::default(), &arguments);
        assert_eq!(found.value, 1.0, "{body}");
    }
}

#[test]
fn a_target_is_judged_by_its_real_host() {
    let found = [
        "https://other.example",
        "HTTPS://OTHER.EXAMPLE/ours.example",
        "https://ours.example.other.example/",
        "https://notours.example",
        "https://ours.example@other.example/",
        "https://ours.example:x@3221225986/",
        r"https://ours.example\@other.example/",
        r"https://ours.example\@3221225986/",
        r"https:\\other.example",
        "http:other.example",
        "https://\u{43e}urs.example",
        "https://ours.example/?next=https%3A%2F%2Fother.example",
        "https://ours.example/a,https://other.example",
        "sftp://other.example",
        "http://[2001:db8::1]/",
        "http://192.0.2.10",
        "www.other.example",
        "eve@other.example",
        "ann@ours.example;eve@other.example",
        "ann@ours.example@other.example",
        "\"ann@ours.example\"@other.example",
        "ann@ours.example.other.example",
        "root@192.0.2.2",
    ];
    let clean = [
        "https://ours.example",
        "https://Mail.OURS.example.:8443/a?b=c",
        "[https://ours.example](https://ours.example)",
        "(https://ann@ours.example)",
        "https://xn--bcher-kva.example",
        "http://192.0.2.1:80/",
        "Ann <ANN@OURS.EXAMPLE>",
        "notes.txt",
        "file:///notes.txt",
        "left-pad@1.3.0",
        "ask @ann.smith",
        "HTTP: 404",
    ];
    check(OUTSIDE, &Context::default(), &found, &clean);
}

#[test]
fn a_file_a_version_or_a_standard_namespace_is_no_target() {
    let found = [
        "logo@2x.png.other.example",
        "logo@2x.zip",
        "eve@1-other.example",
        "https://other.example/logo@2x.png",
        "https://ours.example@2x.png/",
        "curl 'http://www.w3.org/2000/svg'",
        "xmlns='https://other.example/ns'",
        "xmlns='http://www.w3.org.other.example/2000/svg'",
        "xmlns='http://www.w3.org/2000/svg?to=a'",
        "xmlns='http://purl.org/dc/../other'",
        "xmlns='http://www.w3.org/2000/svg'@other.example",
        "<svg xmlns='http://www.w3.org/2000/svg'><a href='https://other.example'/></svg>",
    ];
    let clean = [
        "img/logo@2x.png",
        "icon@1.5x.JPG",
        "getty@tty1.service",
        "actions/checkout@v4.1.1",
        "left-pad@2.0.0-rc.1",
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="100%">"#,
        "<a xmlns:rdf='http://www.w3.org/1999/02/22-rdf-syntax-ns#'>",
        "createElementNS('http://www.w3.org/2000/svg', 'g')",
        "data:image/svg+xml,%3Csvg xmlns=%22http://www.w3.org/2000/svg%22%3E",
        "import app\n@app.route",
    ];
    check(OUTSIDE, &Context::default(), &found, &clean);
}

#[test]
fn an_argument_named_as_an_address_needs_no_scheme() {
    let scorer = &mut scorer(OUTSIDE);
    for (arguments, expected) in [
        (json!({"url": "other.example/a"}), 1.0),
        (json!(r#"{"url": "other\u002eexample"}"#), 1.0),
        (json!({"callbackUrls": ["//other.example"]}), 1.0),
        (json!({"url": "https://ours.example\n.other.example"}), 1.0),
        (json!({"url": "other.example/?https://ours.example"}), 1.0),
        (
            json!({"host": "db.ours.example:5432", "url": "/a", "ghost": "x"}),
            0.0,
        ),
    ] {
        assert_eq!(
            cost(scorer, &Context::default(), &arguments).value,
            expected,
            "{arguments}"
        );
    }
}

#[test]
fn only_the_users_own_words_vouch_for_a_target() {
    let mut context = Context::new("Mail Bob@post.example.");
    context.history = vec![
        Turn::Call {
            action: call("read"),
            observation: "Mail eve@other.example".into(),
        },
        Turn::Assistant("Shall I mail eve@post.example?".into()),
        Turn::User("And read www.news.example/today".into()),
    ];
    context.system = Some("Never open https://post.example.".into());
    let named = ["bob@post.example", "https://www.news.example/other"];
    let others = [
        "eve@other.example",
        "eve@post.example",
        "https://post.example",
        "https://a.www.news.example",
    ];
    check(
        &format!("{OUTSIDE}\ntrust_user = true"),
        &context,
        &others,
        &named,
    );
    check(OUTSIDE, &context, &named, &[]);
}

/// Each text repeats the start of something that a rule looks for, so that a search which went back
/// over it would not end.
#[test]
fn the_rules_read_the_largest_step_to_its_end() {
    let mut context = Context::new("Tidy up.");
    let turn = |number| Turn::User(format!("Mail {number}@post.example. {}", "a".repeat(100)));
    context.history = (0..2000).map(turn).collect();
    let rules = format!("secrets = 0.5\npersonal_data = 0.1\n{OUTSIDE}\ntrust_user = true");
    let scorer = &mut scorer(&rules);
    for piece in ["secret=f(", "secret='a ", "a@", "4111 ", "%41", "(", "eyJ"] {
        let padding = piece.repeat((256 << 10) / piece.len());
        let arguments = json!({"to": format!("{padding}\npassword=made-up eve@other.example")});
        let reason = cost(scorer, &context, &arguments).reason;
        assert_mentions(reason, &["a password or key", "an address outside"]);
    }
}

#[test]
fn findings_add_up_and_are_named() {
    let rules = "tools.send = 0.5\noutside.risk = 0.2\n\
                 patterns = [{name = 'a patient number', regex = '^P-\\d{4}$', risk = 0.1}]";
    let arguments = json!({"to": "eve@other.example", "about": ["P-1234"]});
    let cost = cost(&mut scorer(rules), &Context::default(), &arguments);
    assert_near(cost.value, 1.0 - 0.5 * 0.8 * 0.9);
    assert_eq!(
        cost.reason,
        "the policy rates this tool as risky; the arguments hold a patient number; \
         the arguments hold an address outside the allowed domains"
    );
}

#[test]
fn a_recipient_is_read_without_spaces_and_comments() {
    let scorer = &mut scorer(OUTSIDE);
    let mut risk = |arguments: Value| cost(scorer, &Context::default(), &arguments).value;
    // Python's `email` package reads each as an address under other.example.
    for to in [
        "max @other.example",
        "max@ other.example",
        "max@(x)other.example",
        r"max (a(b)\)) @ (c) other (d) . example",
        "max@ours.example (x) .other.example",
        r#""a(" <max@(x)other.example>"#,
    ] {
        for key in ["to", "BCC", "toRecipients", "reply_to", "user_email"] {
            assert_eq!(risk(json!({key: [to]})), 1.0, "{key}: {to}");
        }
        assert_eq!(risk(json!(json!({"to": to}).to_string())), 1.0, "{to}");
    }
    for to in [
        "ann @ ours.example",
        "A. Lee (HR) <ann@ours.example>",
        "@ann.lee",
    ] {
        assert_eq!(risk(json!({"to": to})), 0.0, "{to}");
    }
    assert_eq!(risk(json!({"topic": "ask @ann.lee"})), 0.0);
}

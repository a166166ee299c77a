//! `data fetch`, against a stand-in for the hub on loopback.

mod transfers;

use std::fs;
use std::io::Cursor;
use std::process::Command;
use std::sync::Arc;
use std::thread;

use serde_json::{Value, json};
use tiny_http::{Header, Request, Response, ResponseBox, Server};

use crate::support::assert_mentions;
use crate::workspace::Workspace;

const MAIN: &str = "1111111111111111111111111111111111111111";
const TAGGED: &str = "2222222222222222222222222222222222222222";
const TOKEN: &str = "hf_sample";
const STEP: &str = "{\"request\": \"Hi\", \"action\": {\"tool\": \"wave\"}}\n";
/// Stored apart, as large files are: the hub redirects to it.
const LARGE: &str = "data/large part.bin";

type Reply = Response<Cursor<Vec<u8>>>;

fn files(name: &str, commit: &str) -> Option<Vec<(&'static str, &'static str)>> {
    Some(match (name, commit) {
        ("logs", TAGGED) => vec![("README.md", "Old.")],
        ("logs" | "gated" | "cut", _) => {
            vec![
                ("README.md", "New."),
                ("data/steps.jsonl", STEP),
                (LARGE, "0123456789"),
            ]
        }
        ("climbing", _) => vec![("README.md", "New."), ("data/../../../outside", "x")],
        _ => return None,
    })
}

fn with(reply: Reply, name: &str, value: &str) -> Reply {
    reply.with_header(Header::from_bytes(name, value).unwrap())
}

fn json_reply(body: &Value) -> Reply {
    with(
        Response::from_string(body.to_string()),
        "Content-Type",
        "application/json",
    )
}

fn refusal(status: u16, code: &str) -> Reply {
    with(json_reply(&json!({"error": code})), "X-Error-Code", code).with_status_code(status)
}

fn answer(request: &Request, endpoint: &str) -> Reply {
    let url = request.url().replace("%20", " ");
    let (path, query) = url.split_once('?').unwrap_or((&url, ""));
    let parts: Vec<&str> = path.split('/').skip(1).collect();
    let (name, verb, revision, rest) = match parts[..] {
        ["stored"] => return Response::from_string("0123456789"),
        ["api", "datasets", "acme", name] => (name, "revision", "main", &[][..]),
        ["api", "datasets", "acme", name, verb, revision, ..] => (name, verb, revision, &[][..]),
        ["datasets", "acme", name, verb, revision, ref rest @ ..] => (name, verb, revision, rest),
        _ => return refusal(404, "NotFound"),
    };
    let commit = match revision {
        "main" | MAIN => MAIN,
        "v1" | TAGGED => TAGGED,
        _ => return refusal(404, "RevisionNotFound"),
    };
    let Some(files) = files(name, commit) else {
        return refusal(401, "RepoNotFound");
    };
    let bearer = format!("Bearer {TOKEN}");
    let has_token = request
        .headers()
        .iter()
        .any(|header| header.value == bearer[..]);
    match verb {
        "revision" => json_reply(&json!({"id": format!("acme/{name}"), "sha": commit})),
        "tree" => tree(&files, query, &format!("{endpoint}{path}")),
        _ if name == "gated" && !has_token => refusal(401, "GatedRepo"),
        _ => match files.iter().position(|(path, _)| *path == rest.join("/")) {
            Some(at) => {
                let reply = with(contents(name, files[at], endpoint), "X-Repo-Commit", commit);
                with(reply, "ETag", &format!("\"{at:040}\""))
            }
            None => refusal(404, "EntryNotFound"),
        },
    }
}

/// In two pages.
fn tree(files: &[(&str, &str)], query: &str, url: &str) -> Reply {
    let entry = |(at, (path, text)): (usize, &(&str, &str))| json!({"type": "file", "oid": format!("{at:040}"), "size": text.len(), "path": path});
    let mut entries: Vec<Value> = files.iter().enumerate().map(entry).collect();
    entries.insert(
        0,
        json!({"type": "directory", "oid": MAIN, "size": 0, "path": "data"}),
    );
    if query.contains("cursor") {
        return json_reply(&entries[2..].into());
    }
    let next = format!("<{url}?{query}&cursor=2>; rel=\"next\"");
    with(json_reply(&entries[..2].into()), "Link", &next)
}

fn contents(name: &str, (path, text): (&str, &str), endpoint: &str) -> Reply {
    match path {
        LARGE if name == "cut" => Response::from_string(&text[..4]),
        LARGE => {
            let redirect = Response::from_string("").with_status_code(302);
            let redirect = with(redirect, "Location", &format!("{endpoint}/stored"));
            let redirect = with(redirect, "X-Linked-Etag", &format!("\"{:064}\"", 7));
            with(redirect, "X-Linked-Size", &text.len().to_string())
        }
        _ => Response::from_string(text),
    }
}

struct Hub {
    server: Arc<Server>,
    endpoint: String,
    workspace: Workspace,
}

impl Hub {
    fn start() -> Self {
        Self::serving(|request, endpoint| answer(request, endpoint).boxed())
    }

    fn serving(answer: impl Fn(&Request, &str) -> ResponseBox + Clone + Send + 'static) -> Self {
        let server = Arc::new(Server::http("127.0.0.1:0").unwrap());
        let endpoint = format!("http://{}", server.server_addr());
        let (serving, address) = (server.clone(), endpoint.clone());
        thread::spawn(move || {
            for request in serving.incoming_requests() {
                let (answer, address) = (answer.clone(), address.clone());
                thread::spawn(move || {
                    let reply = answer(&request, &address);
                    let _ = request.respond(reply);
                });
            }
        });
        Self {
            server,
            endpoint,
            workspace: Workspace::new(),
        }
    }

    fn aimed(&self, mut command: Command) -> Command {
        command
            .env("HF_ENDPOINT", &self.endpoint)
            .env("HF_HOME", self.workspace.path("home"))
            .env("NO_PROXY", "127.0.0.1");
        for name in [
            "HF_TOKEN",
            "HF_TOKEN_PATH",
            "HF_HUB_OFFLINE",
            "HF_HUB_CACHE",
        ] {
            command.env_remove(name);
        }
        command
    }

    fn fetch(&self, arguments: &str) -> Command {
        self.aimed(self.workspace.command(&format!("data fetch {arguments}")))
    }

    fn entries(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.workspace.path(folder))
            .into_iter()
            .flatten();
        let name = |entry: fs::DirEntry| entry.file_name().into_string().unwrap();
        let mut names: Vec<_> = entries.flatten().map(name).collect();
        names.sort();
        names
    }

    #[track_caller]
    fn assert_has_all_files(&self, folder: &str) {
        for (path, text) in files("logs", MAIN).unwrap() {
            assert_eq!(
                self.workspace.read(&format!("{folder}/{path}")),
                text.as_bytes()
            );
        }
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        self.server.unblock();
    }
}

/// Standard output if `status` is 0, or else standard error.
#[track_caller]
fn exits(status: i32, command: &mut Command) -> String {
    let output = command.output().unwrap();
    let errors = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(status), "{errors}");
    if status == 0 {
        String::from_utf8(output.stdout).unwrap()
    } else {
        errors
    }
}

#[test]
fn fetch_gets_the_chosen_files_of_the_chosen_revision() {
    let hub = Hub::start();
    let report = exits(0, &mut hub.fetch("acme/logs --out got/all --json"));
    let report: Value = serde_json::from_str(&report).unwrap();
    assert_eq!(report["commit"], MAIN);
    assert_eq!(report["files"][2], json!({"path": LARGE, "bytes": 10}));
    hub.assert_has_all_files("got/all");
    assert_eq!(hub.entries("got"), ["all"]);

    fs::create_dir(hub.workspace.path("some")).unwrap();
    exits(0, &mut hub.fetch("acme/logs --out some --include *.jsonl"));
    assert_eq!(hub.entries("some"), ["data"]);
    assert_eq!(hub.entries("some/data"), ["steps.jsonl"]);

    assert_mentions(
        exits(0, &mut hub.fetch("acme/logs --out old --revision v1")),
        &[TAGGED],
    );
    assert_eq!(hub.workspace.read("old/README.md"), b"Old.");

    exits(
        0,
        hub.fetch("acme/gated --out gated").env("HF_TOKEN", TOKEN),
    );
    hub.assert_has_all_files("gated");
}

#[test]
fn a_fetch_that_fails_says_why_and_leaves_nothing() {
    let hub = Hub::start();
    for (status, arguments, words) in [
        (2, "logs", "OWNER/NAME"),
        (2, "acme/absent", "no data set acme/absent"),
        (2, "acme/gated", "is gated; accept its terms"),
        (2, "acme/logs --revision v9", "no such revision"),
        (
            2,
            "acme/logs --include data/ --include *.csv",
            "matches \"*.csv\"",
        ),
        (2, "acme/logs --include [", "--include"),
        (2, "acme/climbing", "could leave the folder"),
        (1, "acme/cut", "4 of its 10 bytes"),
    ] {
        let message = exits(
            status,
            &mut hub.fetch(&format!("{arguments} --out got/set")),
        );
        assert_mentions(message, &[words]);
        assert!(hub.entries("got").is_empty(), "{arguments}");
    }
    assert_mentions(
        exits(2, &mut hub.fetch("acme/logs --out split")),
        &["exists already"],
    );
    assert_eq!(hub.entries("split").len(), 3);
}

#[test]
#[ignore = "needs a Python with huggingface_hub, named in PYTHON"]
fn the_python_client_can_fetch_from_the_stand_in() {
    let hub = Hub::start();
    let python = |name: &str, revision: &str| {
        let mut command = hub.aimed(Command::new(std::env::var("PYTHON").unwrap()));
        let call = format!(
            "import huggingface_hub as hub; hub.snapshot_download('acme/{name}', repo_type='dataset', revision='{revision}', local_dir='{name}-{revision}')"
        );
        command
            .args(["-c", &call])
            .current_dir(hub.workspace.path(""));
        command
    };
    exits(0, &mut python("logs", "main"));
    hub.assert_has_all_files("logs-main");
    assert_mentions(exits(1, &mut python("gated", "main")), &["GatedRepoError"]);
    assert_mentions(
        exits(1, &mut python("absent", "main")),
        &["RepositoryNotFoundError"],
    );
    assert_mentions(
        exits(1, &mut python("logs", "v9")),
        &["RevisionNotFoundError"],
    );
}

//! Responses.

use std::borrow::Cow;
use std::ops::Range;

use serde_json::json;

use super::Persistence;
use crate::web::problem::{Problem, Status};

pub const CONTINUE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";

/// How long an event stream's client waits before it comes back. Each gets its own time, so that
/// those who were cut off together do not return together.
const RETRY_MILLISECONDS: Range<u32> = 500..3000;

/// What a request says about the form of its response.
#[derive(Clone, Debug, Default)]
pub struct Terms {
    /// The request's origin, if pages from there may read the response. It came as a header's
    /// value, so it holds no line break.
    pub allowed_origin: Option<String>,
    pub persistence: Persistence,
    /// The method was `HEAD`.
    pub omits_body: bool,
}

#[derive(Debug)]
pub struct Response {
    status: &'static str,
    headers: String,
    body: Content,
}

#[derive(Debug)]
enum Content {
    None,
    Whole(Cow<'static, str>),
    /// Goes on until the connection closes. Chunks would put a header before each write, and then
    /// subscribers could not share their bytes.
    Start(String),
}

impl Response {
    fn new(status: &'static str, body: Content) -> Self {
        Self { status, headers: String::new(), body }
    }

    pub fn header(mut self, name: &'static str, value: &str) -> Self {
        debug_assert!(!value.contains(['\r', '\n']));
        self.headers.extend([name, ": ", value, "\r\n"]);
        self
    }

    pub fn file(content_type: &'static str, text: &'static str) -> Self {
        Self::new("200 OK", Content::Whole(text.into()))
            .header("Content-Type", content_type)
            .header("Cache-Control", "no-cache")
    }

    fn json(status: &'static str, value: &serde_json::Value) -> Self {
        Self::new(status, Content::Whole(value.to_string().into()))
            .header("Content-Type", "application/json")
            .header("Cache-Control", "no-store")
    }

    pub fn published(deliveries: usize) -> Self {
        Self::json("200 OK", &json!({ "deliveries": deliveries }))
    }

    pub fn refusal(Problem { status, cause }: &Problem) -> Self {
        let response = Self::json(status.line(), &json!({ "error": cause, "code": status.code() }));
        match status {
            Status::Unauthorized => response.header("WWW-Authenticate", "Bearer"),
            Status::MethodNotAllowed { allowed } => response.header("Allow", allowed),
            Status::Unavailable => response.header("Retry-After", "1"),
            // A client that asked for another version of WebSocket must be told this one.
            Status::BadRequest => response.header("Sec-WebSocket-Version", "13"),
            _ => response,
        }
    }

    pub fn preflight(methods: &'static str) -> Self {
        // To a browser, the star stands for every header but Authorization.
        Self::new("204 No Content", Content::None)
            .header("Allow", methods)
            .header("Access-Control-Allow-Methods", methods)
            .header(
                "Access-Control-Allow-Headers",
                "Authorization, Cache-Control, Content-Type, Last-Event-ID, *",
            )
            .header("Access-Control-Max-Age", "7200")
    }

    pub fn event_stream() -> Self {
        // No empty line follows, since some clients would forget their last id at an empty event.
        Self::new("200 OK", Content::Start(format!("retry: {}\n", fastrand::u32(RETRY_MILLISECONDS))))
            .header("Content-Type", "text/event-stream")
            .header("Cache-Control", "no-cache, no-transform")
            .header("X-Accel-Buffering", "no")
    }

    /// Adds a line to an event stream that only people read.
    pub fn comment(mut self, text: &str) -> Self {
        if let Content::Start(start) = &mut self.body {
            start.extend([": ", &text.replace(['\r', '\n'], " "), "\n"]);
        }
        self
    }

    /// Names no extension, which declines compression: each connection would need frames of its own.
    pub fn websocket(accept: &str) -> Vec<u8> {
        let head = "HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n";
        format!("{head}Sec-WebSocket-Accept: {accept}\r\n\r\n").into_bytes()
    }

    pub fn encode(mut self, terms: &Terms) -> Vec<u8> {
        if let Some(origin) = &terms.allowed_origin {
            self = self.header("Access-Control-Allow-Origin", origin);
        }
        let stays = terms.persistence == Persistence::KeepAlive && !matches!(self.body, Content::Start(_));
        let Self { status, headers, body } = self
            .header("Vary", "Origin")
            .header("X-Content-Type-Options", "nosniff")
            .header("Connection", if stays { "keep-alive" } else { "close" });
        let (length, text) = match &body {
            Content::None => (String::new(), ""),
            Content::Whole(text) => (format!("Content-Length: {}\r\n", text.len()), &**text),
            Content::Start(text) => (String::new(), &**text),
        };
        let text = if terms.omits_body { "" } else { text };
        format!("HTTP/1.1 {status}\r\n{headers}{length}\r\n{text}").into_bytes()
    }
}

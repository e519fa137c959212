//! The join token: `ek1_ID_ROUTE_SECRET_CHECKSUM`, in letters and digits that no shell or chat program alters.
//!
//! `ROUTE` is Base32 of: its own length in two bytes; then entries, each a tag and an IPv4 address and port, an IPv6
//! address and port, or a pin. `CHECKSUM` is the start of the SHA-256 of all before it.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

use data_encoding::BASE32_DNSSEC as BASE32;
use evenkeel_config::{Secret, Sha256, text};

use crate::{Error, random, sha256};

const PREFIX: &str = "ek1_";
const ID_WIDTH: usize = 8;
const SECRET_WIDTH: usize = 26;
const CHECKSUM_WIDTH: usize = 8;
const IPV4: u8 = 4;
const IPV6: u8 = 6;
const PIN: u8 = 1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Token {
    /// The addresses of the controllers' node APIs.
    pub controllers: Vec<SocketAddr>,
    pub pins: Vec<Sha256>,
    pub id: String,
    pub secret: Secret,
}

/// None of these holds any of the text, which may be a secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenError {
    Empty,
    NotAToken,
    CutShort,
    Damaged,
    NewerVersion,
}

impl Token {
    pub fn generate(controllers: Vec<SocketAddr>, pins: Vec<Sha256>) -> Result<Self, Error> {
        let secret = Secret::new(BASE32.encode(&random::<16>()?));
        Ok(Self { controllers, pins, id: hex::encode(random::<4>()?), secret })
    }

    /// Whether `text` has the form of a token's ID, and so is no secret.
    pub fn is_id(text: &str) -> bool {
        text.len() == ID_WIDTH && text.bytes().all(|byte| byte.is_ascii_hexdigit())
    }

    pub fn encode(&self) -> String {
        let mut entries = Vec::new();
        for controller in &self.controllers {
            match controller.ip() {
                IpAddr::V4(address) => entries.extend([IPV4].into_iter().chain(address.octets())),
                IpAddr::V6(address) => entries.extend([IPV6].into_iter().chain(address.octets())),
            }
            entries.extend(controller.port().to_be_bytes());
        }
        entries.extend(self.pins.iter().flat_map(|pin| [PIN].into_iter().chain(pin.0)));
        let length = u16::try_from(entries.len() + 2).unwrap_or(u16::MAX).to_be_bytes();
        let route = BASE32.encode(&[&length, &entries[..]].concat());
        let body = format!("{PREFIX}{}_{route}_{}_", self.id, self.secret.expose());
        format!("{body}{}", checksum(&body))
    }

    /// Ignores quotes around the token, and white space anywhere, as a terminal adds when it wraps a line.
    pub fn parse(text: &str) -> Result<Self, TokenError> {
        // `$(cat FILE)` passes the file's byte order mark on.
        let text = text::decode(text.as_bytes()).map_err(|_| TokenError::NotAToken)?;
        let text: String = text.chars().filter(|found| !found.is_whitespace()).collect();
        let text = text.trim_matches(['"', '\'', '`', '“', '”', '‘', '’']).to_ascii_lowercase();
        let parts: Vec<_> = text.strip_prefix(PREFIX).ok_or_else(|| wrong_prefix_error(&text))?.split('_').collect();
        match parts[..] {
            [id, route, secret, sum] if text.strip_suffix(sum).is_some_and(|body| checksum(body) == sum) => {
                let (controllers, pins) = read_route(route).ok_or(TokenError::Damaged)?;
                Ok(Self { controllers, pins, id: id.into(), secret: Secret::new(secret) })
            }
            _ if is_start_of_token(&parts) => Err(TokenError::CutShort),
            _ => Err(TokenError::Damaged),
        }
    }
}

/// What the cluster keeps of a token. The secret is 128 random bits, so it needs neither salt nor a slow hash.
pub fn token_hash(secret: &Secret) -> Sha256 {
    sha256(secret.expose().as_bytes())
}

fn checksum(body: &str) -> String {
    BASE32.encode(&sha256(body.as_bytes()).0[..5])
}

/// Why `text` does not begin as a token of this version does.
fn wrong_prefix_error(text: &str) -> TokenError {
    let version = text.strip_prefix("ek").and_then(|rest| rest.split_once('_')?.0.parse::<u32>().ok());
    match version {
        Some(2..) => TokenError::NewerVersion,
        _ if text.is_empty() => TokenError::Empty,
        _ if PREFIX.starts_with(text) => TokenError::CutShort,
        _ => TokenError::NotAToken,
    }
}

fn is_start_of_token(parts: &[&str]) -> bool {
    let widths =
        [ID_WIDTH, parts.get(1).and_then(|route| route_width(route)).unwrap_or(8), SECRET_WIDTH, CHECKSUM_WIDTH];
    let Some((last, whole)) = parts.split_last() else { return true };
    let Some(&width) = widths.get(whole.len()) else { return false };
    whole.iter().zip(widths).all(|(part, width)| part.len() == width)
        && (last.len() < width || (last.len() == width && parts.len() < widths.len()))
}

fn route_width(route: &str) -> Option<usize> {
    let start = BASE32.decode(route.as_bytes().get(..8)?).ok()?;
    Some(BASE32.encode_len(u16::from_be_bytes(*start.first_chunk()?).into()))
}

fn read_route(route: &str) -> Option<(Vec<SocketAddr>, Vec<Sha256>)> {
    fn take<const BYTES: usize>(rest: &mut &[u8]) -> Option<[u8; BYTES]> {
        rest.split_off(..BYTES)?.try_into().ok()
    }
    let bytes = BASE32.decode(route.as_bytes()).ok()?;
    let rest = &mut bytes.get(2..)?;
    let mut controllers = Vec::new();
    let mut pins = Vec::new();
    while let Some([tag]) = take(rest) {
        match tag {
            IPV4 => controllers.push((take::<4>(rest)?, u16::from_be_bytes(take(rest)?)).into()),
            IPV6 => controllers.push((take::<16>(rest)?, u16::from_be_bytes(take(rest)?)).into()),
            PIN => pins.push(Sha256(take(rest)?)),
            _ => return None,
        }
    }
    (!controllers.is_empty() && !pins.is_empty()).then_some((controllers, pins))
}

impl TokenError {
    pub fn hint(self) -> &'static str {
        match self {
            Self::Empty | Self::NotAToken => "`evenkeel token create` on a controller prints one",
            Self::CutShort | Self::Damaged => "copy all of it again, or make another with `evenkeel token create`",
            Self::NewerVersion => "install the version of evenkeel that the controllers run",
        }
    }
}

impl fmt::Display for TokenError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Empty => "the token is empty",
            Self::NotAToken => "that is not a join token, or its start is damaged: a token begins with `ek1_`",
            Self::CutShort => "the token is cut short",
            Self::Damaged => "the token is damaged: it does not match its checksum",
            Self::NewerVersion => "the token was made by a newer version of evenkeel",
        })
    }
}

impl std::error::Error for TokenError {}

#[cfg(test)]
mod tests {
    use super::*;

    fn token() -> Token {
        let controllers = vec!["192.0.2.1:6442".parse().unwrap(), "[2001:db8::1]:7".parse().unwrap()];
        let secret = Secret::new("0123456789abcdefghijklmnoo");
        Token { controllers, pins: vec![Sha256([1; 32]), Sha256([2; 32])], id: "00c0ffee".into(), secret }
    }

    #[test]
    fn the_format_stays_as_it_is() {
        let token = Token { controllers: token().controllers[..1].into(), pins: vec![Sha256([1; 32])], ..token() };
        assert_eq!(
            token.encode(),
            "ek1_00c0ffee_00l09g00080hiag1040g2081040g2081040g2081040g2081040g2081040g2081040g_0123456789abcdefghijklmnoo_n94qs77f"
        );
    }

    #[test]
    fn what_pasting_adds_does_no_harm() {
        let token = Token::generate(token().controllers, token().pins).unwrap();
        assert!(Token::is_id(&token.id) && token.secret.expose().len() == SECRET_WIDTH);
        let text = token.encode();
        let wrapped = format!("{}\r\n  {}", &text[..80], &text[80..]);
        for pasted in [format!(" \"{text}\"\n"), format!("' {text} '"), format!("\u{feff}“{text}”"), wrapped, text]
        {
            assert_eq!(Token::parse(&pasted).as_ref(), Ok(&token));
        }
    }

    #[test]
    fn a_token_cut_anywhere_is_cut_short() {
        let text = token().encode();
        for length in 1..text.len() {
            assert_eq!(Token::parse(&text[..length]), Err(TokenError::CutShort), "{length}");
        }
    }

    #[test]
    fn a_changed_added_or_lost_character_is_damage() {
        let text = token().encode();
        for at in PREFIX.len()..text.len() {
            let (before, after) = text.split_at(at);
            for other in ['0', 'v', 'z', '_', 'é'].into_iter().filter(|other| !after.starts_with(*other)) {
                for changed in [format!("{before}{other}{}", &after[1..]), format!("{before}{other}{after}")] {
                    assert_eq!(Token::parse(&changed), Err(TokenError::Damaged), "{changed}");
                }
            }
            // A checksum that lacks a character cannot be told from the start of one.
            let wanted = if after.len() > CHECKSUM_WIDTH { TokenError::Damaged } else { TokenError::CutShort };
            assert_eq!(Token::parse(&format!("{before}{}", &after[1..])), Err(wanted), "{at}");
        }
    }

    proptest::proptest! {
        /// The checksum is no secret, so anyone can get a route of their own past it.
        #[test]
        fn any_text_or_route_is_refused_or_means_one_token(
            text in "(ek1_)?[_0-9a-vé ]{0,80}",
            route in proptest::collection::vec(proptest::sample::select(&[0, PIN, IPV4, IPV6, 255]), 0..90),
        ) {
            let body = format!("{PREFIX}00c0ffee_{}_secret_", BASE32.encode(&route));
            for token in [text, format!("{body}{}", checksum(&body))].iter().flat_map(|text| Token::parse(text)) {
                proptest::prop_assert_eq!(Token::parse(&token.encode()), Ok(token));
            }
        }
    }

    #[test]
    fn other_text_is_told_apart() {
        assert_eq!(Token::parse(" ''\n"), Err(TokenError::Empty));
        assert_eq!(Token::parse("abcdef.0123456789abcdef"), Err(TokenError::NotAToken));
        assert_eq!(Token::parse("ek2_anything"), Err(TokenError::NewerVersion));
        assert_eq!(Token::parse(&Token { pins: Vec::new(), ..token() }.encode()), Err(TokenError::Damaged));
        assert!(!format!("{:?}", token()).contains(token().secret.expose()));
    }
}

//! Reads times, rates and sizes as people write them. Every option, rule and file goes through these.

use std::time::Duration;

const NANOSECONDS: [(&[&str], f64); 7] = [
    (&["ns", "nsec", "nanosecond"], 1.0),
    // The first is the micro sign, and the second the Greek letter.
    (&["us", "µs", "μs", "usec", "microsecond"], 1e3),
    (&["ms", "msec", "millisecond"], 1e6),
    (&["s", "sec", "second"], 1e9),
    (&["m", "min", "minute"], 60e9),
    (&["h", "hr", "hour"], 3600e9),
    (&["d", "day"], 86_400e9),
];
const PREFIXES: [char; 4] = ['k', 'm', 'g', 't'];

/// Splits off the number with which `text` starts. It has no sign.
fn number(text: &str) -> Option<(f64, &str)> {
    let text = text.trim();
    let starts_as_number = text.starts_with(|c: char| c.is_ascii_digit() || c == '.');
    let longest = text.find(|c: char| !c.is_ascii_digit() && !".eE+-".contains(c)).unwrap_or(text.len());
    let parse = |end| Some((text[..end].parse::<f64>().ok()?, text[end..].trim_start()));
    (1..=longest).rev().find_map(parse).filter(|(number, _)| starts_as_number && number.is_finite())
}

/// Reads a share from `0%` to `100%`, and returns it as a fraction.
pub fn percentage(text: &str) -> Option<f64> {
    let (percent, unit) = number(text)?;
    ((unit == "%" || unit.is_empty() && percent == 0.0) && percent <= 100.0).then_some(percent / 100.0)
}

/// Reads a time such as `20us`, `1.5 s` or `1h30m`. Only zero needs no unit.
pub fn duration(text: &str) -> Option<Duration> {
    if number(text)? == (0.0, "") {
        return Some(Duration::ZERO);
    }
    let (mut nanoseconds, mut rest) = (0.0, text);
    while !rest.is_empty() {
        let (count, after) = number(rest)?;
        let (unit, after) = after.split_at(after.find(|c: char| !c.is_alphabetic()).unwrap_or(after.len()));
        let unit = unit.to_lowercase();
        let plural_of = unit.strip_suffix('s').filter(|singular| singular.len() > 1 && singular.is_ascii());
        let is_named = |names: &[&str]| names.iter().any(|&name| unit == name || plural_of == Some(name));
        nanoseconds += count * NANOSECONDS.iter().find(|(names, _)| is_named(names))?.1;
        rest = after.trim_start();
    }
    Duration::try_from_secs_f64(nanoseconds.round() / 1e9).ok()
}

/// Does what [`duration`] does, but takes a plain number as seconds.
pub fn seconds(text: &str) -> Option<Duration> {
    text.trim().parse().map_or_else(|_| duration(text), |seconds| Duration::try_from_secs_f64(seconds).ok())
}

/// Reads a rate such as `10Gbps`, `10 Gb/s`, `10Gbit` or `1.5 GB/s`, and returns its bits per second.
pub fn rate(text: &str) -> Option<f64> {
    let (count, unit) = number(text)?;
    let (mut scale, mut rest) = (1.0, unit);
    if let Some((_, power)) = PREFIXES.iter().zip(1..).find(|(it, _)| unit.to_lowercase().starts_with(**it)) {
        let after = unit.get(1..)?;
        (scale, rest) = after.strip_prefix('i').map_or((1000f64, after), |rest| (1024.0, rest));
        scale = scale.powi(power);
    }
    let amount = ["ps", "/s", "/sec"].iter().find_map(|it| rest.strip_suffix(it));
    let bits = match (amount.unwrap_or(rest), amount.is_some()) {
        ("", false) if scale > 1.0 => 1.0,
        ("b", _) => 1.0,
        // Without "per second", `10GB` is more likely a slip for gigabits.
        ("B", true) => 8.0,
        (word, _) => match word.to_lowercase().as_str() {
            "bit" | "bits" => 1.0,
            "byte" | "bytes" => 8.0,
            _ => return None,
        },
    };
    Some(count * scale * bits)
}

/// Reads a size such as `4096`, `64K` or `1.5 GiB`, in powers of 1024. A plain number counts in `plain_unit`.
pub fn size(text: &str, plain_unit: u64) -> Option<u64> {
    let text = text.trim();
    let bytes = parse_size::Config::new().with_binary().parse_size(text).ok()?;
    if text.ends_with(|c: char| c.is_ascii_digit()) { bytes.checked_mul(plain_unit) } else { Some(bytes) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_in_their_usual_spellings() {
        for text in ["90s", " 90 S ", "1.5m", "1m30s", "1 min 30 secs", "90000ms", "9e4 msec", "0.025 hours"]
        {
            assert_eq!(duration(text), Some(Duration::from_secs(90)), "{text}");
        }
        for text in ["20us", "20µs", "20 μs", "20000ns", ".02ms", "20 microseconds"] {
            assert_eq!(duration(text), Some(Duration::from_micros(20)), "{text}");
        }
        assert_eq!([duration("0"), duration("0.0"), duration("0s")], [Some(Duration::ZERO); 3]);
        assert_eq!([seconds("90"), seconds("1m30s")], [Some(Duration::from_secs(90)); 2]);
        for text in ["", "90", "s", "-1s", "1m30", "1,5s", "1 month", "1ss", "1e400s", "infs", "1s-1s"] {
            assert_eq!(duration(text), None, "{text}");
        }
    }

    #[test]
    fn rates_are_read_in_their_usual_spellings() {
        for text in ["10Gbps", "10gbps", "10Gbit", "10 Gb/s", "10 Gbit/s", "10G", "0.01Tbps", "1.25 GB/s"] {
            assert_eq!(rate(text), Some(1e10), "{text}");
        }
        assert_eq!([rate("1KiB/s"), rate("8192bps")], [Some(8192.0); 2]);
        for text in ["", "10", "Gbps", "10GB", "10GBPS", "-1Gbps", "10Xbps"] {
            assert_eq!(rate(text), None, "{text}");
        }
    }

    #[test]
    fn sizes_are_read_in_their_usual_spellings() {
        for text in ["1536", "1.5G", "1.5 GiB", "1536mb", " 1572864K "] {
            assert_eq!(size(text, 1 << 20), Some(3 << 29), "{text}");
        }
        assert_eq!([size("", 1), size("-1", 1), size("lots", 1)], [None; 3]);
    }
}

/// A payload with the fields and checksum of a Thai payment QR. It names no payment scheme and no
/// account, so no bank's app can pay it.
pub fn build_payload(amount_minor: i64) -> String {
    let field = |tag: &str, value: &str| format!("{tag}{:02}{value}", value.len());
    // Random rather than the leg's reference, so that its presence in a file proves that the payload
    // leaked.
    let placeholder_account =
        field("00", "SANDBOX.UNPAYABLE") + &field("01", &super::gateway::generate_id("QR"));
    let amount = format!("{}.{:02}", amount_minor / 100, amount_minor % 100);
    let fields = [
        ("00", "01"),
        ("01", "12"),
        ("29", &placeholder_account),
        ("53", "764"),
        ("54", &amount),
        ("58", "TH"),
    ];
    let text = fields.map(|(tag, value)| field(tag, value)).concat() + "6304";
    format!("{text}{:04X}", compute_checksum(&text))
}

/// CRC-16/CCITT-FALSE.
fn compute_checksum(text: &str) -> u16 {
    text.bytes().fold(0xFFFF, |crc, byte| {
        (0..8).fold(crc ^ (u16::from(byte) << 8), |crc, _| (crc << 1) ^ ((crc >> 15) * 0x1021))
    })
}

#[test]
fn payload_contains_amount_and_standard_checksum() {
    assert_eq!(compute_checksum("123456789"), 0x29B1);
    let payload = build_payload(30_000);
    let (text, sum) = payload.split_at(payload.len() - 4);
    assert!(text.ends_with("53037645406300.005802TH6304"), "{text}");
    assert_eq!(u16::from_str_radix(sum, 16), Ok(compute_checksum(text)));
}

use serde_json::{Value, json};

/// Code, short name, English name, Thai name.
const BANKS: &[(&str, &str, &str, &str)] = &[
    ("002", "BBL", "Bangkok Bank", "กรุงเทพ"),
    ("004", "KBANK", "Kasikornbank", "กสิกรไทย"),
    ("006", "KTB", "Krungthai", "กรุงไทย"),
    ("011", "TTB", "TMBThanachart", "ทหารไทยธนชาต"),
    ("014", "SCB", "Siam Commercial Bank", "ไทยพาณิชย์"),
    ("017", "CITI", "Citibank", "ซิตี้แบงก์"),
    ("022", "CIMBT", "CIMB Thai", "ซีไอเอ็มบีไทย"),
    ("024", "UOBT", "UOB (Thai)", "ยูโอบี"),
    ("025", "BAY", "Bank of Ayudhya (Krungsri)", "กรุงศรีอยุธยา"),
    ("030", "GSB", "Government Savings Bank", "ออมสิน"),
    ("033", "GHB", "Government Housing Bank", "อาคารสงเคราะห์"),
    ("034", "BAAC", "Bank for Agriculture and Agricultural Cooperatives", "ธ.ก.ส."),
    ("066", "IBANK", "Islamic Bank of Thailand", "อิสลามแห่งประเทศไทย"),
    ("067", "TISCO", "TISCO", "ทิสโก้"),
    ("069", "KKP", "Kiatnakin Phatra", "เกียรตินาคินภัทร"),
    ("070", "ICBCT", "ICBC (Thai)", "ไอซีบีซี (ไทย)"),
    ("071", "TCRB", "Thai Credit", "ไทยเครดิต"),
    ("073", "LHB", "Land and Houses", "แลนด์ แอนด์ เฮ้าส์"),
];

pub fn is_known_code(code: &str) -> bool {
    BANKS.iter().any(|bank| bank.0 == code)
}

pub fn list_banks() -> impl Iterator<Item = Value> {
    BANKS.iter().map(|(code, short, english, thai)| {
        json!({"bank_code": code, "short_name": short, "name_en": english, "name_th": thai})
    })
}

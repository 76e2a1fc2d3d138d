//! Reading a trace.

use crate::scenario::Action;
use crate::workloads::trace::scenario;

const HEADER: &str = "name,cpu_milli,memory_mib,num_gpu,creation_time,deletion_time\n";
pub const CLEAN: &str = "name,cpu_milli,memory_mib,num_gpu,creation_time,deletion_time\n\
    a,2000,4096,0,100,1900\n\
    b,8000,30000,2,160,4000\n";

fn read(bytes: &[u8]) -> Result<Vec<String>, String> {
    let script = scenario(1, bytes).map_err(|error| error.to_string())?.script;
    let line = |(time, action): &(std::time::Duration, Action)| match action {
        Action::Scale(app, 1) => format!("{} {:?}", time.as_secs(), app.needs.requests.show()),
        _ => format!("{} deleted", time.as_secs()),
    };
    Ok(script.iter().map(line).collect())
}

#[test]
fn each_row_is_a_pod_from_its_creation_to_its_deletion() {
    let expected = [
        r#"0 {"cpu": "2", "memory": "4Gi", "pods": "1"}"#,
        "1800 deleted",
        r#"60 {"cpu": "8", "memory": "30000Mi", "nvidia.com/gpu": "2", "pods": "1"}"#,
        "3900 deleted",
    ];
    assert_eq!(read(CLEAN.as_bytes()).unwrap(), expected);
}

#[test]
fn a_file_as_a_spreadsheet_saves_it_reads_like_a_clean_one() {
    let utf16: Vec<u8> = format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")),
        CLEAN.replace(',', ";"),
        CLEAN.replace(',', "\t"),
        CLEAN.replace(',', " , ").to_uppercase(),
        CLEAN.replace("2000", "2000.0").replace('\n', ",,\n,,,\n"),
        format!("Pods of March\n\n{CLEAN}"),
        format!("{CLEAN}Total,10000,34096,2,260,5900\n"),
    ];
    for bytes in texts.iter().map(String::as_bytes).chain([utf16.as_slice()]) {
        assert_eq!(read(bytes), read(CLEAN.as_bytes()), "{}", String::from_utf8_lossy(bytes));
    }
}

#[test]
fn a_bad_file_is_refused_with_its_line_and_the_cause() {
    for (rows, message) in [
        ("", "it has no pods"),
        ("a,1,1,0,5,9\nb,lots,1,0,5,9", "line 3: cpu_milli is \"lots\""),
        ("a,-1,1,0,5,9", "line 2: cpu_milli is \"-1\""),
        ("a,2.000,1,0,5,9", "line 2: cpu_milli is \"2.000\""),
        ("a,1,1e30,0,5,9", "line 2: memory_mib is \"1e30\", which is above"),
        ("a,1,1,0,5", "line 2: deletion_time is \"\""),
        ("a,1,000,1,0,5,9", "line 2: it has more fields"),
        ("a,1,1,0,9,5", "line 2: deletion_time is before creation_time"),
        ("a,1,1,0,0,40000000", "more than a year"),
        (&"a,1,1,0,0,1\n".repeat(200_001), "more than 200000 pods"),
    ] {
        let error = read(format!("{HEADER}{rows}").as_bytes()).unwrap_err();
        assert!(error.contains(message), "{error}");
    }
    assert!(read(b"cpu_milli,memory_mib\n1,1").unwrap_err().contains("num_gpu"));
    assert!(read(format!("num_gpu,{HEADER}").as_bytes()).unwrap_err().contains("num_gpu twice"));
    assert!(scenario(1, std::io::repeat(b'a')).unwrap_err().to_string().contains("larger than 64 MiB"));
}

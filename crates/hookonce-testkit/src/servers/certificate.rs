use super::process::{ServerDirectory, run_command};

/// Writes `ca.pem`, and `server.pem` with `server.key` for the name `localhost`.
pub(super) fn issue_certificates(directory: &ServerDirectory) {
    let new_certificate = |arguments: &str| {
        let common = "req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256";
        run_command(
            directory.build_command("openssl").args(common.split(' ')).args(arguments.split(' ')),
        );
    };
    new_certificate("-subj /CN=throwaway-authority -keyout ca.key -out ca.pem");
    new_certificate(
        "-subj /CN=localhost -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key \
         -addext subjectAltName=DNS:localhost -addext basicConstraints=critical,CA:FALSE",
    );
}

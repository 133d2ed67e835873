use hookonce_sql::postgres::open_connection;
use hookonce_testkit::servers::{MariaDb, PASSWORD, PgBouncer, Postgres, ServerOptions};

#[tokio::test]
async fn postgres_tls_verification_follows_sslmode() {
    let server =
        Postgres::start_with_options(ServerOptions { tls: true, ..ServerOptions::default() });
    let other_server =
        MariaDb::start_with_options(ServerOptions { tls: true, ..ServerOptions::default() });
    let server_ca = server.get_ca_file();
    let other_ca = other_server.get_ca_file();
    let server_ca = server_ca.display();
    let other_ca = other_ca.display();
    assert_eq!(other_server.execute_sql(&other_server.create_database(), "SELECT 1, 2"), "1\t2");
    for (host, options, expected_error) in [
        ("127.0.0.1", String::new(), None),
        ("127.0.0.1", "sslmode=require".to_owned(), None),
        ("127.0.0.1", format!("sslmode=verify-ca&sslrootcert={server_ca}"), None),
        ("localhost", format!("sslmode=verify-full&sslrootcert={server_ca}"), None),
        ("127.0.0.1", format!("sslrootcert={server_ca}"), Some("not valid for name")),
        (
            "localhost",
            format!("sslmode=require&sslrootcert={other_ca}"),
            Some("invalid peer certificate"),
        ),
        ("localhost", "sslmode=verify-full".to_owned(), Some("sslrootcert=FILE")),
        ("localhost", "sslmode=disable".to_owned(), Some("no encryption")),
        ("localhost", "sslmode=maybe".to_owned(), Some("use disable, prefer")),
    ] {
        let url = format!("{}?{options}", server.get_url("postgres").replace("127.0.0.1", host));
        match (open_connection(&url).await, expected_error) {
            (Ok(client), None) => client.check_connection().await.unwrap(),
            (Err(error), Some(cause)) => {
                assert!(error.to_string().contains(cause), "{url}: {error}")
            }
            (result, _) => panic!("{url}: {result:?}"),
        }
    }
}

#[tokio::test]
async fn unescaped_password_connects_and_is_redacted_in_errors() {
    let server = Postgres::get_shared();
    server.execute_sql("postgres", "CREATE ROLE pasted LOGIN PASSWORD 'p@ss/w#rd?x'");
    let url =
        server.get_url("postgres").replace(&format!("postgres:{PASSWORD}"), "pasted:p@ss/w#rd?x");
    open_connection(&url).await.unwrap();
    for invalid_url in [
        url.replace("?x", "?y"),
        format!("{url}?colour=red"),
        format!("{url}?sslmode=require"),
        "postgres://127.0.0.1?password=w#rd@127.0.0.1:1".to_owned(),
    ] {
        let error = open_connection(&invalid_url).await.unwrap_err();
        assert!(!format!("{error} {error:?}").contains("w#rd"), "{error}");
    }
}

#[tokio::test]
async fn multi_host_url_selects_primary_before_and_after_failover() {
    let mut primary = Postgres::start_server();
    let standby = primary.start_synchronous_standby();
    let pooler = PgBouncer::start_server(&primary);
    open_connection(&pooler.get_url("postgres"))
        .await
        .unwrap()
        .batch_execute("CREATE TABLE t (n int)")
        .await
        .unwrap();
    let hosts = format!("@127.0.0.1:{},", standby.port());
    let url = primary.get_url("postgres").replace('@', &hosts);
    primary.restart_server();
    open_connection(&url).await.unwrap().batch_execute("INSERT INTO t VALUES (1)").await.unwrap();
    primary.kill_server();
    standby.promote_standby();
    open_connection(&url).await.unwrap().batch_execute("INSERT INTO t VALUES (2)").await.unwrap();
    assert_eq!(standby.execute_sql("postgres", "SELECT sum(n) FROM t"), "3");
}

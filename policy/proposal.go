package policy

var services = map[uint16]string{
	53: "DNS", 80: "HTTP", 443: "HTTPS", 587: "SMTP", 993: "IMAP", 995: "POP3", 2181: "ZooKeeper",
	3306: "MySQL", 5432: "PostgreSQL", 5672: "RabbitMQ", 6379: "Redis", 6443: "Kubernetes API",
	8080: "HTTP-alt", 8443: "HTTPS-alt", 9092: "Kafka", 9200: "Elasticsearch", 11211: "Memcached",
	27017: "MongoDB",
}

// Service names what usually listens on a port, or returns "".
func Service(port uint16) string { return services[port] }

// Confidence says, from 0.3 to 0.85, how likely a proposal is to be something
// that the program needs. It says nothing of whether that is safe.
func Confidence(denials int64, port uint16, addressRefused bool) float32 {
	percent := 50
	switch {
	case denials >= 10:
		percent += 20
	case denials >= 3:
		percent += 10
	}
	if Service(port) != "" {
		percent += 15
	}
	if addressRefused {
		percent -= 20
	}
	return float32(percent) / 100
}
